//! The sandbox's root: its own /tmp and home at their usual paths, and nothing that is not granted.

use crate::support::{AGENT, GIT, Lab, WORK, needs};

#[test]
fn the_home_and_tmp_keep_their_paths_and_are_fresh_in_each_run() {
    let lab = Lab::new().file("../.netrc", "text").file("../../on-the-host", "text");
    let script = "set -e; ls -A ~ ../..; echo a > ~/.own; echo b > /tmp/own-$PPID; echo c > /var/tmp/own; echo d > /dev/shm/own
                  cat ../.own /tmp/own-* /var/tmp/own /dev/shm/own; cd; pwd -P; cd /tmp; /bin/pwd; readlink /proc/self/cwd";
    let home = lab.home().display().to_string();
    for _ in 0..2 {
        let printed = lab.shell(WORK, script).quietly();
        assert_eq!(printed, format!("../..:\nhome\n\n{home}:\nproject\na\nb\nc\nd\n{home}\n/tmp\n/tmp\n"));
    }
    assert!(!lab.has("../.own"));
}

#[test]
fn what_is_not_granted_does_not_exist_and_every_directory_can_be_listed() {
    let script = "import errno, os
def fails(action, *arguments):
    try: action(*arguments)
    except OSError as error: return errno.errorcode[error.errno]
calls = open, os.stat, os.lstat, os.listdir, os.readlink, os.chdir, os.statvfs, os.listxattr, lambda path: os.open(path, os.O_PATH)
print({fails(call, path) for call in calls for path in ['../secret', '/etc/shadow', '/root', 'link/', '/usr/../root']})
print(os.access('../secret', os.F_OK), fails(os.execv, '../secret', ['a']), 'usr' in os.listdir('/'), 'shadow' in os.listdir('/etc'))
print(fails(os.mkdir, '/new'), fails(os.chmod, '/etc', 0o777), os.access('/etc', os.W_OK), fails(open, '/etc/hosts', 'w'))
print(fails(os.rename, os.getcwd(), '../other'), fails(os.rename, 'script.py', '/tmp/moved'))";
    let lab = Lab::new().file("../secret", "text");
    lab.host("ln -s ../secret link");
    lab.python(WORK, script)
        .prints("{'ENOENT'}\nFalse ENOENT True False\nEROFS EROFS False EROFS\nEBUSY EXDEV\n");
}

#[test]
fn programs_and_scripts_run_from_the_private_directories() {
    let script = r#"set -e; mkdir -p /tmp/bin ~/bin; cp /bin/sh /tmp/bin/shell; cp /bin/readlink ~/bin
        ~/bin/readlink /proc/self/exe | sed "s,$HOME,~,"
        printf '#!/tmp/bin/shell -u\necho "$0|$#|$1|$-"; cat /proc/$$/comm\n' > plain
        printf '#! %s  one word \n' $PWD/plain > /tmp/bin/nested; printf '#!/tmp/missing\n' > broken
        cp plain /tmp/bin/closed; chmod +x plain broken /tmp/bin/nested
        ./plain a; PATH=/tmp/bin:$PATH nested $(seq 30000) | sed "s,$PWD,.,"
        ./broken 2> /dev/null || echo $?; /tmp/bin/closed 2> /dev/null || echo $?"#;
    let printed = Lab::new().shell(WORK, script).ok();
    assert_eq!(printed, "~/bin/readlink\n./plain|1|a|u\nplain\n./plain|30002|one word|u\nnested\n127\n126\n");
}

#[test]
fn a_private_directory_can_be_watched_and_entered_however_deep_it_is() {
    let script = "import ctypes, os
libc, deep = ctypes.CDLL(None), '/tmp/' + '/'.join(['d' * 200] * 9)
os.makedirs(deep); os.chdir(deep); watch = libc.inotify_init()
assert libc.inotify_add_watch(watch, deep.encode(), 0x100) == 1
open('new', 'w'); handle = os.open(deep, os.O_PATH)
print(os.getcwd() == deep, os.read(watch, 99)[16:19], os.stat('new', dir_fd=handle).st_size)";
    Lab::new().python(WORK, script).prints("True b'new' 0\n");
}

#[test]
fn git_finds_the_identity_that_goes_with_a_directory_in_the_home() {
    needs!("git");
    let lab = Lab::repository(":").file("../.work", "[user]\nemail = work@lab.test\n");
    lab.host(&format!("{GIT}; git config --global 'includeIf.gitdir:~/project/.path' '~/.work'"));
    let script = "git commit -q --allow-empty -m second; git log -1 --format=%ae";
    lab.shell(&format!("{AGENT}allow read \"~/.gitconfig\", \"~/.work\""), script).prints("work@lab.test\n");
}

#[test]
fn a_granted_file_stays_readable_when_the_user_saves_it_by_rename() {
    let lab = Lab::new().file("../.settings", "old\n");
    let mut live =
        lab.live(&format!("{WORK}allow read \"~/.settings\""), "pause; cat ~/.settings || echo gone");
    lab.host("echo new > ../draft; mv ../draft ../.settings");
    live.go();
    assert!(!live.finish().stderr.contains("Permission denied"));
}

#[test]
fn a_grant_under_a_cache_shows_through_and_leaves_nothing_there() {
    let lab = Lab::new().file("../.agent/settings", "mine\n").file("../.agent/deep/skills/one", "skill\n");
    let cache = format!("{WORK}cache \"~/.agent\"\n");
    let granted = format!("{cache}allow read \"~/.agent/settings\", \"~/.agent/deep/skills\"");
    let script = "cd ~/.agent; echo run >> log; cat settings deep/skills/one log";
    let mut beside = lab.live(&granted, "pause; cat ~/.agent/settings");
    lab.shell(&granted, script).prints("mine\nskill\nrun\n");
    beside.go();
    beside.finish().prints("mine\n");
    assert_eq!(lab.host("cd ../.cache/aee/*/agent*/ && find . -mindepth 1"), "./log\n");

    let mut killed = lab.live(&granted, "pause");
    killed.signal("KILL");
    killed.finish();
    crate::support::eventually("the next launch clears up", || {
        lab.shell(&cache, "ls -A ~/.agent").ok() == "log\n"
    });
    lab.shell(&cache, "echo own > ~/.agent/settings; cat ~/.agent/settings").prints("own\n");
    assert_eq!(lab.read("../.agent/settings"), "mine\n");
}

#[test]
fn a_private_directory_or_a_cache_can_stand_anywhere() {
    let lab = Lab::new().file("build/host", "");
    let rules = format!("{WORK}cache \"./build\"\nprivate \"/srv/scratch\"");
    let script = "touch /srv/scratch/a build/$(ls build | wc -l); ls /srv/scratch build";
    lab.shell(&rules, script).prints("/srv/scratch:\na\n\nbuild:\n0\n");
    lab.shell(&rules, script).prints("/srv/scratch:\na\n\nbuild:\n0\n1\n");
    assert_eq!(lab.host("ls build"), "host\n");
}

#[test]
fn a_program_runs_with_a_loader_in_a_private_directory_and_by_execveat() {
    needs!("cc", "python3");
    let source = "#include <stdio.h>\nint main(int count, char **words) { puts(words[count - 1]); }";
    let by_directory = "import ctypes, os, platform
call, words = {'x86_64': 322, 'aarch64': 281}[platform.machine()], (ctypes.c_char_p * 3)(b'own', b'at')
ctypes.CDLL(None).syscall(call, os.open('/', os.O_PATH), b'tmp/own', words, None, 0x100)";
    let script = "cp $(ldd /bin/true | grep -o '/[^ ]*/ld-[^ ]*') /tmp/loader; cc main.c -o /tmp/own -Wl,--dynamic-linker=/tmp/loader
                  /tmp/own plain; python3 at.py; cd /; cd proc; test -e self/stat && echo processes";
    let lab = Lab::new().file("main.c", source).file("at.py", by_directory);
    lab.shell(WORK, script).prints("plain\nat\nprocesses\n");
}
