import os

from doors import keep

keep(os.getxattr("/home/lab/download", "user.origin"))
