apiVersion: v2
name: shardrec
description: API servers, inference replicas and a Ray cluster, on a bucket and PostgreSQL.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
