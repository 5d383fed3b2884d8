# Make a corpus, convert it into a bucket, and train from there on two ranks:
#   docker compose -f docker/compose.yaml run --build --rm train
#   docker compose -f docker/compose.yaml down --volumes
# MINIO_IMAGE chooses another MinIO image, which needs `mc` for the health check.
name: shardpipe

x-job: &job
  image: shardpipe
  pull_policy: never
  init: true
  volumes: [data:/data]
  environment:
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_ACCESS_KEY_ID: &key example-key
    AWS_SECRET_ACCESS_KEY: &secret example-secret
    AWS_DEFAULT_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"

services:
  minio:
    image: ${MINIO_IMAGE:-quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z}
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: *key
      MINIO_ROOT_PASSWORD: *secret
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: [objects:/data]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 1s
      retries: 60

  bucket:
    <<: *job
    command:
      - python
      - -c
      - |
        import contextlib, botocore.session
        s3 = botocore.session.Session().create_client("s3")
        with contextlib.suppress(s3.exceptions.BucketAlreadyOwnedByYou):
            s3.create_bucket(Bucket="corpora")
    depends_on:
      minio: {condition: service_healthy}
      corpus: {condition: service_completed_successfully} # which builds the image

  corpus:
    <<: *job
    build: {context: .., dockerfile: docker/Dockerfile}
    command:
      - python
      - -c
      - |
        import pathlib, shardpipe.demo.made_up
        shardpipe.demo.made_up.make_tones(pathlib.Path("tones"))

  convert:
    <<: *job
    command: [shardpipe, convert, librispeech, tones, "s3://corpora/tones", --shard-size, 4MB]
    depends_on:
      bucket: {condition: service_completed_successfully}

  train:
    <<: *job
    command:
      [torchrun, --nproc-per-node, "2", --master-addr, 127.0.0.1,
       -m, shardpipe.demo.train, "s3://corpora/tones/train", --epochs, "2"]
    depends_on:
      convert: {condition: service_completed_successfully}

volumes:
  data:
  objects:
