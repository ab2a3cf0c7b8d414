"""What every server process needs: ports, health, logs and an orderly stop."""
