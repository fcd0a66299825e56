import subprocess

held = b"x" * (48 << 20)
children = [subprocess.Popen(["cat", "notes.txt"], stdout=subprocess.PIPE) for _ in range(8)]
with open("out", "wb") as out:
    out.writelines(child.communicate()[0] for child in children)
