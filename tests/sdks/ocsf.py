"""Prints each way in which the records on standard input break OCSF's own schema, and then how many there were."""

import functools
import json
import sys

import jsonschema
from ocsf_json_schema import OcsfJsonSchema, OcsfJsonSchemaEmbedded, get_ocsf_schema


@functools.cache
def validator(version, class_uid, profiles):
    schemas = OcsfJsonSchemaEmbedded(OcsfJsonSchema(get_ocsf_schema(version=version)))
    schema = schemas.get_class_schema(schemas.lookup_class_name_from_uid(class_uid), list(profiles))
    return jsonschema.Draft202012Validator(schema)


records = [json.loads(line) for line in sys.stdin]
for record in records:
    metadata = record["metadata"]
    for error in validator(metadata["version"], record["class_uid"], tuple(metadata["profiles"])).iter_errors(record):
        print(record["type_uid"], error.json_path, error.message[:200])
print(len(records))
