import os

os.fchmod(0, 0o777)
