//! A program that breaks no rule cannot tell that the broker makes its calls.

use super::DOTENV;
use crate::support::{AGENT, Lab, needs, scaled};

#[test]
fn random_calls_give_what_they_give_with_no_sandbox() {
    needs!("python3");
    let lab = Lab::new().file("../../bin/random_calls.py", include_str!("random_calls.py"));
    for seed in 0..scaled(12, 400) {
        // A path can climb out of the directory that the calls start in, but not out of these.
        let script = format!(
            "mkdir -p 1/2/3/4/5/6; cd 1/2/3/4/5/6; python3 - {seed} 500 < ../../../../../../calls.py"
        );
        let reset = "chmod -R u+rwx .; rm -rf 1; cp ../../bin/random_calls.py calls.py";
        lab.host(reset);
        let bare = lab.host(&script);
        assert!(bare.lines().filter(|line| !line.contains(" E")).count() > 50, "{bare}");
        lab.host(reset);
        let brokered = lab.shell(if seed % 3 == 0 { AGENT } else { DOTENV }, &script).quietly();
        assert_eq!(bare.lines().zip(brokered.lines()).find(|(one, other)| one != other), None, "seed {seed}");
        assert_eq!(bare.len(), brokered.len(), "seed {seed}");
        if seed % 3 == 1 {
            let private = lab.shell(AGENT, &format!("cp calls.py /tmp; cd /tmp; {script}")).quietly();
            let private = private.replace("/tmp/1/", &format!("{}/1/", lab.workspace().display()));
            assert_eq!(
                bare.lines().zip(private.lines()).find(|(one, other)| one != other),
                None,
                "seed {seed}"
            );
            assert_eq!(bare.len(), private.len(), "seed {seed}");
        }
    }
}

#[test]
fn an_open_that_waits_holds_up_no_other_and_can_be_interrupted() {
    let script = "for n in {1..20}; do mkfifo p$n; cat p$n & done; echo free > file; cat file
                  for n in {20..1}; do echo -n x > p$n; done; wait; echo; timeout 0.2 cat p1; echo $?; echo y | cat /dev/stdin";
    assert_eq!(Lab::new().shell(DOTENV, script).quietly(), format!("free\n{}\n124\ny\n", "x".repeat(20)));
}

#[test]
fn an_open_that_fails_for_lack_of_a_descriptor_leaves_the_file_whole() {
    let lab = Lab::new().file("a", "text");
    lab.shell(AGENT, "ulimit -n 3; : > a").says("Too many open files");
    assert_eq!(lab.read("a"), "text");
}

#[test]
fn paths_longer_than_the_kernel_spells_out_still_work() {
    needs!("python3");
    let script =
        "import os, shutil\ntop = os.getcwd()\nfor n in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)
open('a', 'w').write('text'); os.rename('a', 'b'); print(open('b').read())
try: open('.env', 'w')
except PermissionError: print('denied')
os.chdir(top); shutil.rmtree('d' * 200)";
    Lab::new().python(DOTENV, script).prints("text\ndenied\n").exits(0);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_storm_of_signals_fails_no_call() {
    needs!("cc");
    let source = r#"
        #include <errno.h>
        #include <fcntl.h>
        #include <signal.h>
        #include <stdio.h>
        #include <sys/stat.h>
        #include <sys/time.h>
        #include <unistd.h>
        static volatile long signals;
        static void count(int number) { signals++; }
        int main(void) {
            sigaction(SIGALRM, &(struct sigaction){.sa_handler = count}, 0);
            setitimer(ITIMER_REAL, &(struct itimerval){{0, 700}, {0, 700}}, 0);
            long failed = 0;
            char *here = getcwd(0, 0);
            while (signals < 2000) {
                int made = open("a", O_CREAT | O_EXCL | O_WRONLY, 0600), read = open("a", O_RDONLY);
                failed += made < 0 || read < 0 || mkdir("d", 0700) || rename("a", "d/a") || chdir("d")
                    || unlink("a") || chdir("..") || chdir(here) || rmdir("d");
                close(made), close(read);
            }
            printf("%ld\n", failed);
        }"#;
    let lab = Lab::new().file("storm.c", source);
    lab.host("cc -o storm storm.c");
    lab.shell(DOTENV, "./storm; cd /tmp; $OLDPWD/storm").prints("0\n0\n");
}

#[test]
fn a_debugger_works_where_the_policy_allows_one() {
    needs!("strace");
    let rules = format!("{DOTENV}allow syscall ptrace, process_vm_readv");
    let run = Lab::new()
        .file(".env", "secret")
        .shell(&rules, "strace -f -o log sh -c 'cat .env; echo ran'; grep -c 'env.*EACCES' log");
    run.prints("ran\n1\n");
}

#[test]
fn landlock_rules_that_a_program_puts_on_itself_still_hold() {
    needs!("python3");
    let script = "import ctypes, os, struct
libc = ctypes.CDLL(None); open('a', 'w')
if libc.syscall(446, libc.syscall(444, struct.pack('Q', 2), 8, 0), 0): exit(print('refused'))
open('a')
if os.fork(): exit(os.wait()[1])
try: open('a', 'w')
except PermissionError: print('held')";
    Lab::new().python(DOTENV, script).prints("held\n");
}

#[test]
fn a_program_that_was_just_written_can_be_run() {
    let script = "for job in 1 2 3; do (for _ in $(seq 150); do
                    cp /bin/true a$job; ./a$job; cat /bin/true > b$job; chmod +x b$job; ./b$job; rm a$job b$job
                  done) & done 2>&1; wait";
    Lab::new().shell(AGENT, script).prints("");
}

#[test]
fn a_programs_own_landlock_rule_covers_all_that_it_sees_beneath() {
    let script = "import ctypes, os, struct
libc = ctypes.CDLL(None); ruleset = libc.syscall(444, struct.pack('Q', 4), 8, 0)
for path in '/etc', '/dev', '..': assert libc.syscall(445, ruleset, 1, struct.pack('=Qi', 4, os.open(path, os.O_PATH)), 0) == 0
assert libc.syscall(446, ruleset, 0) == 0
print([libc.open(path, 0) > 0 for path in (b'/etc/passwd', b'/etc/hosts', b'/dev/urandom', b'script.py', b'/usr/bin/env')])";
    Lab::new().python(AGENT, script).prints("[True, True, True, True, False]\n");
}
