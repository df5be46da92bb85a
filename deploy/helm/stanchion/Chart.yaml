apiVersion: v2
name: stanchion
description: An LLM server in which a request fails alone and always gets the same bits
type: application
version: 0.2.3
appVersion: 0.2.3
