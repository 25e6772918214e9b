scrape_configs:
  - job_name: torchkiln
    scrape_interval: 15s
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: [torchkiln:8000]
