# RECORDFEED_DATA=/path/to/records RECORDFEED_TOKEN=... docker compose -f docker/compose.yaml up
name: recordfeed

services:
  recordfeed:
    image: recordfeed:0.2.0
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      RECORDFEED_TOKEN: ${RECORDFEED_TOKEN:?choose the token that clients will send}
      RECORDFEED_MEMORY_LIMIT: 4GiB
      # Plain copies of compressed or remote files.
      RECORDFEED_DATA_CACHE: /cache/data
      RECORDFEED_DATA_CACHE_BYTES: 50GiB
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - type: bind
        source: ${RECORDFEED_DATA:?give the absolute path of the folder of record files}
        target: /data
        read_only: true
      - state:/state
      - cache:/cache
    mem_limit: 6g
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 15s
    restart: unless-stopped

volumes:
  state:
  cache:
