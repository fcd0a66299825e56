//! Presses keys on a screen in memory, with a clock that the test moves.

use std::time::{Duration, Instant};

use aee_control::{ApprovalScope, RecentDenial, Reply, Request, SandboxState, Status, Usage, Waiting};
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::app::{Action, App};
use crate::screen;

struct Top {
    app: App,
    size: (u16, u16),
    now: Instant,
}

impl Top {
    /// Starts with `status` on the screen for long enough to take an answer.
    fn showing(status: Status) -> Self {
        let mut top = Self { app: App::default(), size: (80, 24), now: Instant::now() };
        top.update(status);
        top.wait(500);
        top
    }

    fn update(&mut self, status: Status) {
        self.app.update(status.name.clone(), Some(status), self.now);
        self.screen();
    }

    fn wait(&mut self, milliseconds: u64) {
        self.now += Duration::from_millis(milliseconds);
    }

    fn screen(&mut self) -> String {
        let mut terminal = Terminal::new(TestBackend::new(self.size.0, self.size.1)).unwrap();
        terminal.draw(|frame| screen::draw(frame, &mut self.app)).unwrap();
        self.app.drawn(self.now);
        terminal.backend().buffer().content().iter().map(|cell| cell.symbol()).collect()
    }

    #[track_caller]
    fn shows(&mut self, text: &str) {
        let screen = self.screen();
        assert!(screen.contains(text), "expected {text:?} in {screen}");
    }

    /// Returns the request that the key sends.
    fn press(&mut self, key: char) -> Option<Request> {
        let action = self.app.press(KeyCode::Char(key).into(), self.now);
        self.screen();
        if let Some(Action::Send(_, request)) = action { Some(*request) } else { None }
    }
}

fn waiting(id: u64) -> Waiting {
    Waiting {
        id,
        request: format!("http POST \"https://api.test/{id}\""),
        detail: "(body: 9 B)".into(),
        rule: "policy.aee:7".into(),
        because: Some("it deploys".into()),
        seconds_left: 51.0,
        body: "the body".into(),
        would_allow: Some(format!("allow http POST \"https://api.test/{id}\"")),
    }
}

fn denial(would_allow: Option<&str>) -> RecentDenial {
    RecentDenial {
        request: "connect \"db.test:5432\"".into(),
        message: "no rule allows it".into(),
        would_allow: would_allow.map(str::to_owned),
        count: 3,
        seconds_ago: 4.0,
    }
}

fn agent(waiting: impl IntoIterator<Item = Waiting>) -> Status {
    let waiting = waiting.into_iter().collect();
    Status { name: "agent".into(), pid: 7, state: SandboxState::Running, waiting, ..Status::default() }
}

fn once(id: u64) -> Option<Request> {
    Some(Request::Approve { id, scope: ApprovalScope::Once })
}

#[test]
fn one_screen_has_the_limits_the_denials_and_the_whole_of_a_request() {
    let memory = Usage {
        cached_percent: None,
        resource: "memory".into(),
        limit: 4096.0,
        used: Some(512.0),
        rule: String::new(),
    };
    let mut top =
        Top::showing(Status { limits: vec![memory], denials: vec![denial(None)], ..agent([waiting(1)]) });
    top.shows("memory: 512B of 4KiB");
    top.shows("3× connect \"db.test:5432\"");
    top.shows("policy.aee:7, because it deploys");
    top.shows("(body: 9 B)");
    top.shows("│ the body");
    top.shows("allow http POST \"https://api.test/1\"");
    top.app.update("agent".into(), None, top.now);
    top.shows("aee-shim run -- COMMAND");
}

#[test]
fn each_key_sends_its_answer() {
    let approve = |scope| Some(Request::Approve { id: 1, scope });
    let on_waiting = |key| Top::showing(agent([waiting(1)])).press(key);
    assert!(on_waiting('o') == approve(ApprovalScope::Once));
    assert!(on_waiting('r') == approve(ApprovalScope::Run));
    assert!(on_waiting('s') == approve(ApprovalScope::Saved));
    assert!(on_waiting('d') == Some(Request::Reject { id: 1 }));
    assert!(Top::showing(agent([Waiting { would_allow: None, ..waiting(1) }])).press('s').is_none());

    let on_denial = |statement, key| {
        let mut top = Top::showing(Status { denials: vec![denial(statement)], ..agent([]) });
        top.press('j');
        top.press('j');
        top.wait(500);
        top.press(key)
    };
    let allow = |save| Some(Request::Allow { rule: "allow it".into(), save });
    assert!(on_denial(Some("allow it"), 'r') == allow(false));
    assert!(on_denial(Some("allow it"), 's') == allow(true));
    assert!(on_denial(Some("allow it"), 'o').is_none());
    assert!(on_denial(None, 'r').is_none());
}

#[test]
fn a_key_with_a_modifier_answers_nothing_and_ctrl_c_quits() {
    let mut top = Top::showing(agent([waiting(1)]));
    let control = |letter| KeyEvent::new(KeyCode::Char(letter), KeyModifiers::CONTROL);
    assert!(top.app.press(control('s'), top.now).is_none());
    assert!(matches!(top.app.press(control('c'), top.now), Some(Action::Quit)));
    assert!(top.press('o') == once(1), "control");
}

#[test]
fn a_request_takes_no_answer_for_half_a_second_after_it_appears_or_is_selected() {
    for (milliseconds, is_taken) in [(499, false), (500, true)] {
        let mut top = Top::showing(agent([]));
        top.update(agent([waiting(1)]));
        top.wait(milliseconds);
        assert!(top.press('o') == once(1).filter(|_| is_taken));

        let mut top = Top::showing(agent([waiting(1), waiting(2)]));
        top.press('j');
        top.wait(milliseconds);
        assert!(top.press('o') == once(2).filter(|_| is_taken));
    }
}

#[test]
fn the_selection_stays_on_its_request_when_the_rows_move() {
    let mut top = Top::showing(agent([waiting(2)]));
    top.update(Status { name: "above".into(), ..agent([waiting(9)]) });
    top.update(agent([waiting(1), waiting(2)]));
    assert!(top.press('o') == once(2));
}

#[test]
fn what_takes_the_place_of_an_unanswered_request_is_not_selected() {
    let replacements = [
        (agent([waiting(2)]), 2),
        (Status { pid: 8, ..agent([waiting(1)]) }, 1),
        (agent([Waiting { would_allow: Some("allow more".into()), ..waiting(1) }]), 1),
    ];
    for (replacement, id) in replacements {
        let mut top = Top::showing(agent([waiting(1)]));
        top.update(replacement);
        top.wait(1000);
        assert!(top.press('o').is_none());
        top.press('j');
        top.wait(500);
        assert!(top.press('o') == once(id), "control");
    }
}

#[test]
fn a_key_that_is_held_down_answers_one_request() {
    let mut top = Top::showing(agent([waiting(1), waiting(2)]));
    assert!(top.press('o') == once(1));
    top.update(agent([waiting(2)]));
    for _ in 0..20 {
        top.wait(100);
        assert!(top.press('o').is_none());
    }
    top.wait(500);
    assert!(top.press('o') == once(2), "control");
}

#[test]
fn an_answer_is_sent_once_and_can_be_tried_again_after_an_error() {
    let mut top = Top::showing(agent([waiting(1)]));
    let Some(Action::Send(key, _)) = top.app.press(KeyCode::Char('s').into(), top.now) else { panic!() };
    top.wait(500);
    assert!(top.press('o').is_none());
    top.app.replied(&key, &Reply::failed("the policy is read-only"));
    top.shows("agent: the policy is read-only");
    top.wait(500);
    assert!(top.press('o') == once(1));
}

#[test]
fn at_every_size_a_statement_is_shown_whole_or_cannot_be_added() {
    let statement = format!("allow http GET \"https://api.test/{}\"", "long/".repeat(40));
    let mut taken = Vec::new();
    for width in [0, 1, 19, 20, 40, 80] {
        for height in 0..=24 {
            let mut top = Top::showing(agent([]));
            top.size = (width, height);
            top.update(agent([Waiting { would_allow: Some(statement.clone()), ..waiting(1) }]));
            top.wait(500);
            let is_shown = top.screen().contains(&statement);
            assert_eq!(top.press('s').is_some(), is_shown, "{width}x{height}");
            taken.extend(is_shown.then_some(top.size));
        }
    }
    assert!(taken.contains(&(80, 24)) && !taken.contains(&(80, 5)));
}

#[test]
fn a_long_body_scrolls_under_a_statement_that_stays() {
    let body = (0..100).map(|number| format!("line {number}.\n")).collect();
    let mut top = Top::showing(agent([Waiting { body, ..waiting(1) }]));
    assert!(!top.screen().contains("line 99."));
    for (key, shown) in [(KeyCode::PageDown, "line 99."), (KeyCode::PageUp, "line 0.")] {
        for _ in 0..10 {
            top.app.press(key.into(), top.now);
        }
        top.shows(shown);
        top.shows("allow http POST");
    }
}

#[test]
fn text_from_the_sandbox_stays_text() {
    let text = "a\x1b[2J\u{202e}\u{200b}\rb";
    let (request, body, would_allow) = (text.into(), text.into(), Some(text.into()));
    let mut top = Top::showing(agent([Waiting { request, body, would_allow, ..waiting(1) }]));
    assert_eq!(top.screen().matches(r"a\u{1b}[2J\u{202e}\u{200b}\rb").count(), 4);
}

#[test]
fn a_sandbox_that_stops_answering_is_silent_and_has_nothing_to_answer() {
    let mut top = Top::showing(agent([waiting(1)]));
    top.app.found("mute".into(), top.now);
    top.app.mark_silent(top.now);
    top.shows("agent  running");
    top.wait(2001);
    top.app.mark_silent(top.now);
    top.shows("agent  silent");
    top.shows("mute   silent");
    assert!(top.press('o').is_none());
}
