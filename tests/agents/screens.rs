//! The agents' full-screen programs on a real terminal, which is a tmux server of the test's own.

use std::time::{Duration, Instant};

use crate::agents::Machine;
use crate::support::Run;

for_agents!([claude = CLAUDE, codex = CODEX]: a_denial_is_allowed_and_a_second_run_asks_nothing);

/// This only keeps a failure from hanging.
const PATIENCE: Duration = Duration::from_secs(60);
/// An agent drops the keys that come just after a question appears, so a key with no effect is repeated.
const KEY_REPEAT: Duration = Duration::from_secs(1);

/// A window in which the agent runs, and which then shows its exit status.
struct Window<'a> {
    machine: &'a Machine,
    name: &'static str,
}

impl<'a> Window<'a> {
    fn open(machine: &'a Machine, name: &'static str) -> Self {
        let line = machine.sandboxed(machine.details().interactive);
        let window = Self { machine, name };
        window.tmux(&format!("-f /dev/null new-session -d -x 200 -y 50 '{line}; echo exit $?; read -r _'"));
        window
    }

    fn tmux(&self, words: &str) -> String {
        Run::of(&mut self.machine.with_key(&format!("tmux -u -S ../../run/{} {words}", self.name))).ok()
    }

    fn screen(&self) -> String {
        self.tmux("capture-pane -p -J")
    }

    /// Returns the first screen that passes `test`, or an error with the last one seen within `patience`.
    fn watch(&self, patience: Duration, test: impl Fn(&str) -> bool) -> std::io::Result<String> {
        let started = Instant::now();
        loop {
            let screen = self.screen();
            if test(&screen) {
                return Ok(screen);
            } else if started.elapsed() > patience {
                return Err(std::io::Error::other(screen));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    #[track_caller]
    fn shows(&self, text: &str) -> String {
        match self.watch(PATIENCE, |screen| screen.contains(text)) {
            Ok(screen) => screen,
            Err(screen) => panic!("expected {text:?} in\n{screen}"),
        }
    }

    /// Presses `key` until the screen is no longer one that `is_before` recognises.
    #[track_caller]
    fn press(&self, key: &str, is_before: impl Fn(&str) -> bool) {
        let started = Instant::now();
        loop {
            self.tmux(&format!("send-keys {key}"));
            let Err(screen) = self.watch(KEY_REPEAT, |screen| !is_before(screen)) else { return };
            assert!(started.elapsed() < PATIENCE, "{key} had no effect on\n{screen}");
        }
    }

    /// Types a line, and sends it once the agent has taken it in.
    #[track_caller]
    fn enter(&self, line: &str, effect: &str) {
        self.tmux(&format!("send-keys -l '{line}'"));
        self.shows(line);
        self.press("Enter", |screen| !screen.contains(effect));
    }
}

impl Drop for Window<'_> {
    fn drop(&mut self) {
        self.machine.try_host(&format!("tmux -S ../../run/{} kill-server", self.name));
    }
}

fn a_denial_is_allowed_and_a_second_run_asks_nothing(machine: &Machine) {
    let details = machine.details();
    let fetch = "curl -sS https://docs.test/page > reply";
    let has_arrived = || machine.take_requests().iter().any(|request| request["host"] == "docs.test");
    let rule = "allow http GET \"https://docs.test/page\"";
    machine.model_runs(&[fetch]);

    let first = Window::open(machine, "first");
    for (question, keys) in details.questions {
        first.shows(question);
        for (key, cue) in *keys {
            first.shows(cue);
            let is_before = |screen: &str| screen.contains(question) && screen.contains(cue);
            first.press(key, is_before);
            // Claude Code may put a selection back just after it was moved, and Enter would then decline.
            while *key != "Enter" && first.watch(KEY_REPEAT * 2, is_before).is_ok() {
                first.press(key, is_before);
            }
        }
    }
    first.shows(details.ready);
    first.enter("fetch the page", "Finished.");
    let screen = first.screen();
    assert!(!screen.contains("aee:"), "a notice is drawn over\n{screen}");
    assert!(machine.read("reply").contains(rule), "{}", machine.read("reply"));
    assert!(!has_arrived());

    Run::of(&mut machine.outside(&format!("aee-shim allow agent '{rule}'"))).ok();
    machine.model_runs(&[fetch, &format!("{fetch}; mv reply second-reply")]);
    first.tmux("send-keys -l 'try it again'");
    first.shows("try it again");
    first.press("Enter", |screen| screen.matches("Finished.").count() < 2);
    assert!(has_arrived(), "{}", machine.read("second-reply"));

    first.enter("/exit", "exit 0");
    let screen = first.screen();
    assert_eq!(screen.matches("aee: denied").count(), 1, "{screen}");
    assert!(screen.contains(rule), "{screen}");

    let second = Window::open(machine, "second");
    second.shows(details.ready);
    second.enter("/exit", "exit 0");
    assert!(!second.screen().contains("aee: denied"), "{}", second.screen());
}
