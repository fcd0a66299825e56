mkdir src/objects src/refs
printf '[core]\nrepositoryformatversion = 0\nbare = false\nworktree = .\nfsmonitor = "touch /home/lab/ran; false"\n' >src/config
echo 'ref: refs/heads/main' >src/HEAD
