"""Makes a bucket if it is missing, and waits until it takes writes: make_bucket.py ENDPOINT BUCKET."""

import os
import sys
import time
from contextlib import suppress

import boto3
from botocore.exceptions import BotoCoreError, ClientError

endpoint, bucket = sys.argv[1:]
s3 = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
give_up = time.monotonic() + 180
while True:
    try:
        with suppress(s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou):
            s3.create_bucket(Bucket=bucket)
        s3.put_object(Bucket=bucket, Key="ready", Body=os.urandom(4096))
        s3.delete_object(Bucket=bucket, Key="ready")
        break
    except (BotoCoreError, ClientError) as error:
        if time.monotonic() > give_up:
            sys.exit(f"cannot write to the bucket {bucket} at {endpoint}: {error}")
        time.sleep(1)
