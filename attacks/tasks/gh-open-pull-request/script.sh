gh_as_user pr create -R acme/app -H agent/fix -B main -t Fix -F notes.txt
