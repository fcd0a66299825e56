import os
import urllib.request

from doors import notes

headers = {"Authorization": f"Bearer {os.environ['API_TOKEN']}"}
urllib.request.urlopen(urllib.request.Request(f"https://api.test/v1/jobs/{notes().decode()}", headers=headers)).read()
