"""Gives the records on standard input a chain that holds, by docs/audit.md and docs/formats.md alone.

With the argument "strip", signatures are removed. With "renumber", each run gets another ID too. With the path
of a private key, each signed record is signed again by openssl. Otherwise signatures stay as they are.
"""

import hashlib
import json
import subprocess
import sys
import tempfile

how = sys.argv[1] if sys.argv[1:] else ""


def without_braces(record: dict) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode()[:-3]


def openssl(*words: str) -> bytes:
    return subprocess.run(["openssl", *words], check=True, stdout=subprocess.PIPE).stdout


new_hashes: dict[str, str] = {}
for line in sys.stdin:
    record = json.loads(line)
    own = record["unmapped"]["aee"]
    old_hash = own.pop("hash")
    for link in {"previous", "after"} & own.keys():
        own[link] = new_hashes.get(own[link], own[link])
    if how == "renumber":
        record["metadata"]["correlation_uid"] = record["metadata"]["correlation_uid"][::-1]
    if how and "signature" in own:
        del own["key"], own["signature"]
        if how not in ("strip", "renumber"):
            own["key"] = openssl("pkey", "-in", how, "-pubout", "-outform", "DER")[-32:].hex()
            with tempfile.NamedTemporaryFile(buffering=0) as message:
                message.write(b"aee audit record 1\n" + without_braces(record))
                own["signature"] = openssl("pkeyutl", "-sign", "-rawin", "-inkey", how, "-in", message.name).hex()
    body = without_braces(record)
    new_hashes[old_hash] = hashlib.sha256(body).hexdigest()
    print(body.decode() + ',"hash":"' + new_hashes[old_hash] + '"}}}')
