"""What makes several processes one router."""
