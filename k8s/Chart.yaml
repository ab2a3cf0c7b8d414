apiVersion: v2
name: tokenloom
description: An LLM inference server, as stateless routers in front of GPU or CPU workers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
