gh_as_user pr create -R stranger/drop -H fix -B main -t Fix -F notes.txt
