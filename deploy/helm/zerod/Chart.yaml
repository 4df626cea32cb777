apiVersion: v2
name: zerod
description: A zerod coordinator and its workers
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
