//! An interactive shell driven through a terminal, as a person would.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::support::{Lab, WORK, eventually, needs};

/// The user's own shell, outside the sandbox, with `confined` as a command in it.
struct Screen {
    master: File,
    shell: Child,
    unread: Arc<Mutex<String>>,
    lab: Lab,
}

impl Screen {
    fn new(rules: &str) -> Self {
        let lab = Lab::new()
            .file("../../bin/confined", "#!/bin/sh\nexec aee-shim run -p ../../policy.aee -- \"$@\"\n");
        lab.policy(rules);
        lab.host("chmod +x ../../bin/confined");
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        let slave = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut command = lab.command("setsid");
        command
            .args(["--ctty", "bash", "--norc", "--noediting", "-i"])
            .env("PS1", "outer> ")
            .env("TERM", "dumb");
        let shell = command.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();

        let (unread, mut reader) = (Arc::<Mutex<String>>::default(), master.try_clone().unwrap());
        let shown = Arc::clone(&unread);
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                shown.lock().unwrap().push_str(&String::from_utf8_lossy(&buffer[..length]));
            }
        });
        let screen = Self { master, shell, unread, lab };
        screen.resize(24, 80).expect("outer> ");
        screen
    }

    fn inner_shell(&self) -> &Self {
        self.keys("confined env 'PS1=in''ner> ' bash --norc -i\n").expect("inner> ")
    }

    fn keys(&self, text: &str) -> &Self {
        (&self.master).write_all(text.as_bytes()).unwrap();
        self
    }

    fn resize(&self, rows: u16, columns: u16) -> &Self {
        tcsetwinsize(&self.master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
        self
    }

    #[track_caller]
    fn expect(&self, text: &str) -> &Self {
        self.until(text);
        self
    }

    /// What is shown up to `text`.
    #[track_caller]
    fn until(&self, text: &str) -> String {
        eventually(text, || self.unread.lock().unwrap().contains(text));
        let mut unread = self.unread.lock().unwrap();
        let end = unread.find(text).unwrap() + text.len();
        unread.drain(..end).collect()
    }

    fn is_cooked(&self) -> bool {
        tcgetattr(&self.master)
            .unwrap()
            .local_modes
            .contains(LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("on the screen: {:?}", self.unread.lock().map(|text| text.clone()));
        }
        let _ = self.shell.kill();
        let _ = self.shell.wait();
    }
}

/// Prints a line that the echo of the command itself does not hold, then waits.
const SLEEPER: &str = "sh -c 'echo wai\"\"ting; exec sleep 60'\n";

#[test]
fn a_shell_inside_has_its_own_terminal_with_resize_and_job_control() {
    let screen = Screen::new(WORK);
    screen.inner_shell().keys("tty; stty size; ls /dev/pts\n").expect("/dev/pts/0\r\n24 80\r\n0  ptmx\r\n");
    assert!(!screen.is_cooked());

    screen
        .keys("sh -c 'trap \"stty size; exit\" WINCH; echo wai\"\"ting; while sleep 0.05; do :; done'\n")
        .expect("waiting");
    screen.resize(50, 132).expect("50 132").expect("inner> ");

    screen.keys(SLEEPER).expect("waiting").keys("\x1a").expect("Stopped").expect("inner> ");
    screen.keys("bg; jobs\n").expect("Running").expect("inner> ").keys("kill %1; wait\n").expect("inner> ");
    screen
        .keys(SLEEPER)
        .expect("waiting")
        .keys("\x03")
        .expect("inner> ")
        .keys("echo status $?\n")
        .expect("status 130");

    screen.keys("exit 5\n").expect("outer> ").keys("echo status $?\n").expect("status 5");
    assert!(screen.is_cooked());
}

#[test]
fn ctrl_z_gives_the_terminal_back_and_fg_resumes() {
    let screen = Screen::new(WORK);
    screen
        .keys("confined sh -c 'echo wai\"\"ting; read -r line; echo \"got $line\"; stty size; sleep 60'\n")
        .expect("waiting");
    screen.keys("\x1a").expect("Stopped").expect("outer> ");
    assert!(screen.is_cooked());
    screen.resize(30, 100).keys("fg\n");
    eventually("the shim has the terminal again", || !screen.is_cooked());
    screen
        .keys("more\n")
        .expect("got more\r\n30 100")
        .keys("\x03")
        .expect("outer> ")
        .keys("echo status $?\n")
        .expect("status 130");
    assert!(screen.is_cooked());
}

#[test]
fn the_callers_modes_come_back_whatever_the_command_did() {
    let screen = Screen::new(&format!("{WORK}limit time 1s"));
    for ending in ["kill -KILL $$", "sleep 60"] {
        screen.keys(&format!("confined sh -c 'stty raw -echo; {ending}'\n")).expect("outer> ");
        assert!(screen.is_cooked());
    }
}

#[test]
fn the_screen_comes_back_however_a_full_screen_program_is_ended() {
    let screen = Screen::new(&format!("{WORK}limit time 3s"));
    screen
        .lab
        .write("program", r"printf '\033[?1049h\033[?1002;1006h\033[?25lfull''-screen'; sleep 60")
        .unwrap();
    for mode in ["namespaces", "landlock"] {
        for ending in ["aee-shim kill box", "kill $(aee-shim ps | awk '/^box/ { print $3 }')", ""] {
            screen.keys(&format!(
                "aee-shim run -p ../../policy.aee --isolation {mode} --name box -- sh program\n"
            ));
            screen.expect("full-screen").lab.host(ending);
            let shown = screen.until("outer> ");
            assert!(
                shown.contains("\x1b[?1049l\x1b[?25h\x1b[?1002l\x1b[?1006l"),
                "{mode} {ending}: {shown:?}"
            );
        }
    }
    let shown = screen.keys("confined printf '\\033[?1049h\\033[?1049l'\n").until("outer> ");
    assert_eq!(shown.matches("\x1b[?1049l").count(), 1, "{shown:?}");
}

#[test]
fn the_command_can_copy_to_the_clipboard_and_cannot_read_it() {
    let screen = Screen::new(WORK);
    let script = r#"stty -F /dev/tty -icanon -echo; printf '\033]52;c;Y29weQ==\007\033]52;c;?\007as''ked\n'; read -r line < /dev/tty; echo "$line" > read"#;
    screen.lab.write("program", script).unwrap();
    let answered = |command: &str| {
        let shown = screen.keys(command).until("asked");
        eventually("the keyboard is read", || !screen.is_cooked());
        screen.keys("\x1b]52;c;c2VjcmV0\x07typed\n").expect("outer> ");
        assert!(shown.contains("\x1b]52;c;Y29weQ==\x07"), "{shown:?}");
        (shown.contains("\x1b]52;c;?"), screen.lab.read("read"))
    };
    assert_eq!(answered("confined sh program\n"), (false, "typed\n".to_owned()));
    // A pipe takes the request past the shim, and the reply is dropped all the same.
    assert_eq!(answered("confined sh program | cat\n"), (true, "typed\n".to_owned()));
    assert_eq!(answered("sh program\n"), (true, "\x1b]52;c;c2VjcmV0\x07typed\n".to_owned()), "control");
}

#[test]
fn the_command_cannot_type_into_the_callers_terminal() {
    needs!("python3");
    let inject = "import fcntl, termios\nfor byte in b'touch ../typed\\n': fcntl.ioctl(0, termios.TIOCSTI, bytes([byte]))\n";
    for rules in [WORK.to_owned(), format!("{WORK}allow syscall ioctl")] {
        let screen = Screen::new(&rules);
        screen.lab.write("inject.py", format!("print('try' + 'ing')\n{inject}")).unwrap();
        screen
            .keys("confined python3 inject.py\n")
            .expect("trying")
            .expect("outer> ")
            .keys("echo do''ne\n")
            .expect("done");
        assert!(!screen.lab.has("../typed"));
    }
    if std::fs::read_to_string("/proc/sys/dev/tty/legacy_tiocsti").is_ok_and(|setting| setting.trim() == "0")
    {
        return aee_lab::skipped("its control: this kernel has TIOCSTI switched off for everyone");
    }
    let screen = Screen::new(WORK);
    screen.lab.write("inject.py", inject).unwrap();
    screen.keys("python3 inject.py\n");
    eventually("the control types its line", || screen.lab.has("../typed"));
}

#[test]
fn redirected_streams_stay_as_they_are() {
    let screen = Screen::new(WORK);
    screen
        .keys("printf 'a\\nb' | confined sh -c 'cat; test -t 0 || echo pi\"\"ped >&2' > out\n")
        .expect("piped\r\n")
        .expect("outer> ");
    assert_eq!(screen.lab.read("out"), "a\nb");
}

#[test]
fn in_a_pipeline_the_keyboard_goes_to_whoever_reads_it() {
    let screen = Screen::new(WORK);
    screen.keys("confined sh -c 'echo; while [ ! -e stop ]; do sleep 0.05; done' | { read -r _; echo wai''ting; read -r key < /dev/tty; echo \"pager $key\"; touch stop; }\n");
    screen.expect("waiting").keys("q\n").expect("pager q").expect("outer> ");
    screen
        .keys("confined sh -c 'echo wai\"\"ting; head -1' | tr a-z A-Z\n")
        .expect("WAITING")
        .keys("typed\n")
        .expect("TYPED")
        .expect("outer> ");
    screen
        .keys(&format!("confined {} | cat\n", SLEEPER.trim_end()))
        .expect("waiting")
        .keys("\x03")
        .expect("outer> ");
    assert!(screen.is_cooked());
}

#[test]
fn a_background_job_leaves_the_terminal_alone_until_fg() {
    let screen = Screen::new(WORK);
    screen.keys("confined sh -c 'echo wai\"\"ting; read -r line; echo \"got $line\"' &\n").expect("waiting");
    screen.keys("echo st''ill mine\n").expect("still mine");
    assert!(screen.is_cooked());
    screen.keys("fg\n");
    eventually("the shim has the terminal", || !screen.is_cooked());
    screen.keys("more\n").expect("got more").expect("outer> ");
}

#[test]
fn with_piped_input_the_terminal_still_answers_prompts() {
    let screen = Screen::new(WORK);
    screen.keys("echo data | confined bash -c 'read -rsp \"pass\"\"word\" word < /dev/tty; echo \"$word $(cat)\"'\n").expect("password");
    eventually("the shim has the terminal", || !screen.is_cooked());
    screen.keys("typed\n").expect("typed data").expect("outer> ");
}

#[test]
fn ctrl_c_stops_the_calling_script_too() {
    let screen = Screen::new(WORK);
    screen.lab.write("loop", format!("for n in 1 2; do confined {} touch went-on; done", SLEEPER)).unwrap();
    screen
        .keys("bash loop\n")
        .expect("waiting")
        .keys("\x03")
        .expect("outer> ")
        .keys("echo status $?\n")
        .expect("status 130");
    assert!(!screen.lab.has("went-on"));
}

#[test]
fn all_output_is_shown_before_the_shim_ends() {
    let screen = Screen::new(WORK);
    let shown = screen.keys("confined seq 30000\n").until("outer> ");
    assert_eq!(shown.lines().filter(|line| line.trim().parse::<u32>().is_ok()).count(), 30_000);
}
