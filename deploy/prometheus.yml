global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: shardrec
    authorization: {credentials_file: /keys/api}
    static_configs:
      - targets: ["api:8000", "inference:8000"]
