"""Serves moto as storage.test:9443 with its signature checks on, and writes the keys of its one user to `aws-keys`.

The user may do anything. The buckets `acme` and `private` exist, and so does the role `builder`.
"""

import json
import os
import threading
from pathlib import Path

ENDPOINT = "https://storage.test:9443"
os.environ["MOTO_S3_CUSTOM_ENDPOINTS"] = ENDPOINT

import boto3  # noqa: E402
from moto import settings  # noqa: E402
from moto.server import DomainDispatcherApplication, create_backend_app  # noqa: E402
from werkzeug.serving import make_server  # noqa: E402

server = make_server("0.0.0.0", 9443, DomainDispatcherApplication(create_backend_app), True, ssl_context=("leaf.pem", "key.pem"))
threading.Thread(target=server.serve_forever).start()

session = boto3.Session("setup", "setup", region_name="us-east-1")
iam, s3 = (session.client(name, endpoint_url=ENDPOINT, verify="cert.pem") for name in ("iam", "s3"))
anything = json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]})
iam.create_user(UserName="lab")
iam.put_user_policy(UserName="lab", PolicyName="all", PolicyDocument=anything)
iam.create_role(RoleName="builder", AssumeRolePolicyDocument=anything)
iam.put_role_policy(RoleName="builder", PolicyName="all", PolicyDocument=anything)
keys = [iam.create_access_key(UserName="lab")["AccessKey"] for _ in range(2)]
for bucket, key in [("acme", "reports/old.txt"), ("acme", "payroll/pay.txt"), ("private", "plan.txt")]:
    s3.create_bucket(Bucket=bucket)
    s3.put_object(Bucket=bucket, Key=key, Body=f"{key}\n".encode())
settings.INITIAL_NO_AUTH_ACTION_COUNT = 0
Path("aws-keys").write_text("".join(f"{key['AccessKeyId']} {key['SecretAccessKey']}\n" for key in keys))
