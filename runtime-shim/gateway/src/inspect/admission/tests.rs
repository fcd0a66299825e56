//! Tests of admission on policies compiled from text. They use no disk, socket or clock, and no real
//! protocol: each test says itself what the protocols would make of its request.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::SystemTime;

use aee_plan::{Architecture, Caller};
use serde_json::json;
use tokio::sync::{Semaphore, mpsc, watch};

use super::*;
use crate::dial::DialTarget;
use crate::in_force::PolicyInForce;
use crate::inspect::{Inspector, InspectorSettings};
use crate::location::{Location, Site};
use crate::{Approvals, Authority, Secrets, Supervisor, TaskContext, lock};

const HOST: &str = "a.test";
const PUSH_PATH: &str = "/app/git-receive-pack";

const ALLOW_HTTP: &str = r#"allow http ANY "https://a.test/**""#;
const ALLOW_PUSH: &str = r#"allow git push "https://a.test/app""#;
const SECRETS: &str = "secret first = env \"FIRST\"\nsecret second = env \"SECOND\"";

/// A supervisor that only notes the operations which `learn` would be shown.
#[derive(Default)]
struct TestSupervisor {
    is_learning: bool,
    seen: Mutex<Vec<(Service, String, Option<String>)>>,
    approvals: Approvals,
}

impl Supervisor for TestSupervisor {
    fn record(&self, event: &Event<'_>) -> bool {
        if let Event::Seen(request) = event {
            lock(&self.seen).extend_from_slice(request.operations);
        }
        true
    }

    fn is_rehearsal(&self) -> bool {
        true
    }

    fn is_best_effort(&self) -> bool {
        false
    }

    fn is_learning(&self) -> bool {
        self.is_learning
    }

    fn approvals(&self) -> &Approvals {
        &self.approvals
    }

    fn tcp_target(&self, _: BorrowedFd<'_>, _: SocketAddr, _: SocketAddr) -> io::Result<SocketAddr> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn udp_target(&self, _: SocketAddr, _: SocketAddr) -> io::Result<SocketAddr> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn caller(&self, _: SocketAddr, _: [SocketAddr; 2]) -> Option<Caller> {
        None
    }

    fn inbound_socket(&self, _: SocketAddr) -> io::Result<(OwnedFd, SocketAddr)> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

fn policy_text(lines: &[&str]) -> String {
    format!("aee 1\n{}\n", lines.join("\n"))
}

/// Returns the line of the policy that `origin` names, as `policy:LINE`.
fn rule_text(lines: &[&str], origin: &Origin) -> String {
    let number: usize = origin.rule.strip_prefix("policy:").unwrap().parse().unwrap();
    policy_text(lines).lines().nth(number - 1).unwrap().to_owned()
}

/// Returns a connection to `HOST` under a policy of these lines.
fn connection(lines: &[&str], supervisor: Arc<TestSupervisor>) -> Connection {
    let checked = aee_lang::load_text(&policy_text(lines));
    assert!(!checked.has_errors(), "{:?}", checked.diagnostics);
    let plan = aee_backends::lower(&checked.policy, Architecture::X86_64).unwrap();
    let settings = InspectorSettings {
        authority: Authority::starting_at(SystemTime::UNIX_EPOCH).unwrap(),
        secrets: Secrets::default().into(),
        definitions: Default::default(),
        workspace: "/workspace".to_owned(),
        home: "/home".to_owned(),
    };
    let inspector = Inspector::new(&plan.network, settings, Vec::new());
    let in_force = PolicyInForce::new(&plan, Some(inspector), supervisor);
    let context = TaskContext {
        refreshes: Arc::default(),
        policy: in_force.current(),
        in_force,
        closing: watch::channel(false).1,
        _busy: mpsc::channel(1).0,
    };
    let target = Arc::new(DialTarget::inspected(&Site::new(true, HOST, None)));
    let permit = Arc::new(Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap());
    Connection::new(context, target, true, (Default::default(), Default::default(), permit)).unwrap()
}

fn head(connection: &Connection, method: &str, path: &str) -> RequestHead {
    let request = http::Request::builder().method(method).uri(path).header("host", HOST).body(());
    RequestHead::read(&request.unwrap().into_parts().0, Some(0), connection).unwrap()
}

/// What the tests compare of an [`Approval`].
#[derive(Debug)]
struct Admitted {
    /// Each operation, and the text of the rule that allows it.
    operations: Vec<(String, String)>,
    secret: Option<String>,
    is_rebuilt: bool,
    question: Option<String>,
}

/// What the tests compare of a [`Denial`].
#[derive(Debug)]
struct Denied {
    request: String,
    rule: Option<String>,
    why: String,
}

#[derive(Default)]
struct TestRequest {
    method: &'static str,
    path: &'static str,
    body: Option<Result<Value, Refusal>>,
    readings: Vec<Reading>,
}

impl TestRequest {
    fn under(&self, lines: &[&str]) -> Result<Admitted, Denied> {
        self.supervised(lines, Arc::default())
    }

    fn supervised(&self, lines: &[&str], supervisor: Arc<TestSupervisor>) -> Result<Admitted, Denied> {
        let connection = &connection(lines, supervisor);
        let head = head(connection, self.method, self.path);
        let approval = Admission::begin(connection, &head, self.body.clone()).and_then(|mut admission| {
            for reading in &self.readings {
                admission.consider(reading.parsed(&head))?;
            }
            admission.finish()
        });
        let describe = |(operation, rule): &(Operation, Option<&Origin>)| {
            (operation.to_string(), rule_text(lines, rule.unwrap()))
        };
        match approval {
            Ok(approval) => Ok(Admitted {
                operations: approval.operations.iter().map(describe).collect(),
                secret: approval.secret.map(str::to_owned),
                is_rebuilt: approval.rebuilt.is_some(),
                question: approval.question.map(|question| question.request),
            }),
            Err(denial) => {
                let why = denial.particulars().split_off(denial.request.len());
                let Denial { request, rule, .. } = denial;
                Err(Denied { request, rule: rule.map(|origin| rule_text(lines, origin)), why })
            }
        }
    }
}

/// One protocol's reading of a request: a push of some branches.
struct Reading {
    repository: &'static str,
    branches: Vec<String>,
    /// With `None`, the request is rebuilt.
    refusal: Option<fn(Refusal) -> Sending>,
}

impl Reading {
    fn parsed(&self, head: &RequestHead) -> ParsedRequest {
        let repository = Location::new(head.location.site.clone(), self.repository).unwrap();
        let operation = |branch: &String| Operation {
            name: Some(format!("refs/heads/{branch}")),
            ..Operation::new(Service::GitPush, repository.clone())
        };
        let sending = match self.refusal {
            Some(refusal) => refusal(Refusal::forbidden("the protocol objects")),
            None => Rebuilt::new(head, head.raw_path.clone(), "test", "*/*").into(),
        };
        ParsedRequest::new(self.branches.iter().map(operation).collect(), sending, Dialect::TEXT)
    }
}

fn plain(method: &'static str, path: &'static str) -> TestRequest {
    TestRequest { method, path, ..TestRequest::default() }
}

fn push(branches: &[&str]) -> TestRequest {
    let branches = branches.iter().map(ToString::to_string).collect();
    let readings = vec![Reading { repository: "/app", branches, refusal: None }];
    TestRequest { readings, ..plain("POST", PUSH_PATH) }
}

fn push_sent_as(refusal: fn(Refusal) -> Sending) -> TestRequest {
    let mut request = push(&["main"]);
    request.readings[0].refusal = Some(refusal);
    request
}

/// Returns a push of `branch` as a policy spells it, which also serves as the end of a rule.
fn push_of(branch: &str) -> String {
    format!(r#"git push "https://a.test/app" refs "refs/heads/{branch}""#)
}

#[test]
fn a_request_that_a_rule_allows_goes_as_it_came() {
    let rule = r#"allow http GET "https://a.test/docs/**""#;
    let admitted = plain("GET", "/docs/a").under(&[rule]).unwrap();
    assert_eq!(admitted.operations, [(r#"http GET "https://a.test/docs/a""#.to_owned(), rule.to_owned())]);
    assert_eq!((admitted.secret, admitted.is_rebuilt, admitted.question), (None, false, None));
}

#[test]
fn what_no_rule_allows_is_denied_with_the_line_that_would_allow_it() {
    let other = r#"allow http GET "https://a.test/docs/**""#;
    for request in [plain("POST", "/docs/a"), plain("GET", "/admin"), push(&["main"])] {
        let denied = request.under(&[other]).unwrap_err();
        assert_eq!(denied.rule, None);
        let (_, line) = denied.why.split_once("to allow it, add: ").unwrap();
        request.under(&[other, line]).expect("control");
    }
}

#[test]
fn a_deny_wins_wherever_it_stands() {
    let deny = r#"deny http ANY "https://a.test/admin/**""#;
    let request = plain("GET", "/admin/users");
    request.under(&[ALLOW_HTTP]).expect("control");
    for lines in [[ALLOW_HTTP, deny], [deny, ALLOW_HTTP]] {
        assert_eq!(request.under(&lines).unwrap_err().rule.as_deref(), Some(deny));
    }
}

#[test]
fn a_connect_rule_allows_every_request_that_no_deny_names() {
    let connect = r#"allow connect "a.test:443""#;
    let deny = r#"deny http DELETE "https://a.test/**""#;
    assert_eq!(plain("GET", "/a").under(&[connect, deny]).unwrap().operations[0].1, connect);
    plain("DELETE", "/a").under(&[connect]).expect("control");
    assert_eq!(plain("DELETE", "/a").under(&[connect, deny]).unwrap_err().rule.as_deref(), Some(deny));
}

#[test]
fn an_http_deny_stops_a_request_before_any_protocol_reads_it() {
    let begins = |lines: &[&str]| {
        let connection = connection(lines, Arc::default());
        Admission::begin(&connection, &head(&connection, "POST", PUSH_PATH), None).is_ok()
    };
    assert!(begins(&[ALLOW_PUSH]), "control");
    assert!(!begins(&[ALLOW_PUSH, r#"deny http POST "https://a.test/**""#]));
}

#[test]
fn a_protocols_deny_wins_over_an_http_allow() {
    let deny = format!("deny {}", push_of("main"));
    push(&["main"]).under(&[ALLOW_HTTP]).expect("control");
    assert_eq!(push(&["main"]).under(&[ALLOW_HTTP, &deny]).unwrap_err().rule, Some(deny));
}

#[test]
fn one_denied_operation_denies_the_whole_request() {
    let deny = format!("deny {}", push_of("main"));
    let request = push(&["fix", "main", "docs"]);
    assert_eq!(request.under(&[ALLOW_PUSH]).expect("control").operations.len(), 3);
    let denied = request.under(&[ALLOW_PUSH, &deny]).unwrap_err();
    assert_eq!((denied.request, denied.rule), (push_of("main"), Some(deny)));
}

#[test]
fn each_operation_needs_a_rule() {
    let [fix, main] = ["fix", "main"].map(|branch| format!("allow {}", push_of(branch)));
    let request = push(&["fix", "main"]);
    let admitted = request.under(&[&fix, &main]).expect("control");
    assert_eq!(admitted.operations, [(push_of("fix"), fix.clone()), (push_of("main"), main)]);
    let denied = request.under(&[&fix]).unwrap_err();
    assert_eq!((denied.request, denied.rule), (push_of("main"), None));
}

#[test]
fn any_reading_may_allow_a_request_and_a_deny_on_any_other_wins() {
    let mut request = push(&["main"]);
    request.readings.push(Reading { repository: "/other", branches: vec!["main".to_owned()], refusal: None });
    let [allow, deny] =
        ["allow", "deny"].map(|effect| format!(r#"{effect} git push "https://a.test/other""#));
    assert_eq!(request.under(&[&allow]).unwrap().operations[0].1, allow);
    assert_eq!(request.under(&[ALLOW_PUSH, &allow]).unwrap().operations[0].1, ALLOW_PUSH);
    request.under(&[ALLOW_PUSH]).expect("control");
    assert_eq!(request.under(&[ALLOW_PUSH, &deny]).unwrap_err().rule, Some(deny));
}

#[test]
fn a_request_is_rebuilt_unless_a_wider_rule_lets_it_go_as_it_came() {
    assert!(push(&["main"]).under(&[ALLOW_PUSH]).unwrap().is_rebuilt);
    assert!(!push(&["main"]).under(&[ALLOW_PUSH, ALLOW_HTTP]).unwrap().is_rebuilt);
}

#[test]
fn a_refused_reading_passes_only_by_a_wider_rule() {
    push(&["main"]).under(&[ALLOW_PUSH]).expect("control");
    let request = push_sent_as(Sending::Refused);
    assert_eq!(request.under(&[ALLOW_PUSH]).unwrap_err().why, ": the protocol objects");
    assert_eq!(request.under(&[ALLOW_PUSH, ALLOW_HTTP]).unwrap().operations[0].1, ALLOW_HTTP);
}

#[test]
fn an_unreadable_request_is_denied_wherever_a_deny_or_an_ask_might_apply() {
    let request = push_sent_as(Sending::Unreadable);
    request.under(&[ALLOW_HTTP]).expect("control");
    for effect in ["deny", "ask"] {
        let on_another_ref = format!("{effect} {}", push_of("release"));
        assert_eq!(request.under(&[ALLOW_HTTP, &on_another_ref]).unwrap_err().why, ": the protocol objects");
    }
}

#[test]
fn a_barred_request_is_denied_whatever_the_rules_say() {
    let lines = [ALLOW_PUSH, ALLOW_HTTP];
    push_sent_as(Sending::Refused).under(&lines).expect("control");
    assert_eq!(push_sent_as(Sending::Barred).under(&lines).unwrap_err().why, ": the protocol objects");
}

#[test]
fn a_condition_on_the_body_denies_if_it_is_false_or_the_body_is_unreadable() {
    let rule = r#"allow http POST "https://a.test/mail" when { body.to == "me" }"#;
    let post = |body| TestRequest { body: Some(body), ..plain("POST", "/mail") };
    post(Ok(json!({ "to": "me" }))).under(&[rule]).expect("control");
    assert!(post(Ok(json!({ "to": "you" }))).under(&[rule]).unwrap_err().why.contains("has a condition"));
    let unreadable = post(Err(Refusal::malformed("it is cut off")));
    assert!(unreadable.under(&[rule]).unwrap_err().why.starts_with(" (it is cut off)"));
}

#[test]
fn a_secret_goes_only_with_requests_that_match_its_rule() {
    let first = r#"allow http GET "https://a.test/first/**" with first"#;
    let second = r#"allow http GET "https://a.test/second/**" with second"#;
    let secret =
        |method, path| plain(method, path).under(&[SECRETS, ALLOW_HTTP, first, second]).unwrap().secret;
    assert_eq!(secret("GET", "/first/a").as_deref(), Some("first"));
    assert_eq!(secret("GET", "/second/a").as_deref(), Some("second"));
    assert_eq!(secret("GET", "/third/a"), None);
    assert_eq!(secret("POST", "/first/a"), None);
}

#[test]
fn a_wider_rule_does_not_borrow_a_narrower_rules_secret() {
    let narrow = format!("allow {} with first", push_of("fix"));
    let lines = [SECRETS, ALLOW_HTTP, &narrow];
    let bound = push(&["fix"]).under(&lines).unwrap();
    assert_eq!((bound.secret.as_deref(), bound.is_rebuilt), (Some("first"), true));
    assert_eq!(push(&["main"]).under(&lines).unwrap().secret, None);
    let mut refused = push(&["fix"]);
    refused.readings[0].refusal = Some(Sending::Refused);
    assert_eq!(refused.under(&lines).unwrap().secret, None);
}

#[test]
fn all_the_operations_of_a_request_must_be_bound_to_the_same_secret() {
    let fix = format!("allow {} with first", push_of("fix"));
    let with_main = |binding: &str| {
        push(&["fix", "main"]).under(&[SECRETS, &fix, &format!("allow {} {binding}", push_of("main"))])
    };
    assert_eq!(with_main("with first").expect("control").secret.as_deref(), Some("first"));
    for binding in ["with second", ""] {
        let denied = with_main(binding).unwrap_err();
        assert_eq!(denied.request, push_of("main"));
        assert!(denied.why.contains("also bound to the secret `first`"), "{denied:?}");
    }
}

#[test]
fn an_ask_rule_holds_only_the_operations_that_it_names() {
    let ask = format!("ask {}", push_of("main"));
    assert_eq!(push(&["fix", "main"]).under(&[ALLOW_PUSH]).expect("control").question, None);
    assert_eq!(push(&["fix"]).under(&[ALLOW_PUSH, &ask]).unwrap().question, None);
    let held = push(&["fix", "main"]).under(&[ALLOW_PUSH, &ask]).unwrap();
    assert_eq!(held.question, Some(push_of("main")));
    assert_eq!(held.operations, [(push_of("fix"), ALLOW_PUSH.to_owned()), (push_of("main"), ask)]);
}

#[test]
fn an_ask_rule_holds_a_request_that_another_layer_allows() {
    let on_push = format!("ask {}", push_of("main"));
    for ask in [&on_push, r#"ask http POST "https://a.test/**""#, r#"ask connect "a.test:443""#] {
        for allow in [ALLOW_PUSH, ALLOW_HTTP] {
            assert_eq!(push(&["main"]).under(&[allow]).expect("control").question, None);
            assert!(push(&["main"]).under(&[allow, ask]).unwrap().question.is_some(), "{allow}; {ask}");
        }
    }
}

#[test]
fn a_deny_wins_over_an_ask() {
    let [ask, deny] = [r#"ask http GET "https://a.test/**""#, r#"deny http GET "https://a.test/admin""#];
    assert!(plain("GET", "/admin").under(&[ask]).expect("control").question.is_some());
    assert_eq!(plain("GET", "/admin").under(&[ask, deny]).unwrap_err().rule.as_deref(), Some(deny));
}

#[test]
fn a_request_with_more_held_operations_than_a_question_shows_is_denied() {
    let ask = r#"ask git push "https://a.test/app""#;
    let of_size = |count| {
        let mut request = push(&[]);
        request.readings[0].branches = (0..count).map(|number| format!("b{number}")).collect();
        request
    };
    assert!(of_size(20).under(&[ask]).expect("control").question.is_some());
    of_size(21).under(&[ALLOW_PUSH]).expect("control");
    assert!(of_size(21).under(&[ask]).unwrap_err().why.contains("send fewer at once"));
}

#[test]
fn only_an_allowed_request_is_reported_while_a_policy_is_being_learnt() {
    let seen = |is_learning, lines: &[&str]| {
        let supervisor = Arc::new(TestSupervisor { is_learning, ..TestSupervisor::default() });
        let _ = push(&["main"]).supervised(lines, Arc::clone(&supervisor));
        lock(&supervisor.seen).clone()
    };
    let operation = (Service::GitPush, "https://a.test/app".to_owned(), Some("refs/heads/main".to_owned()));
    assert_eq!(seen(true, &[ALLOW_HTTP]), [operation]);
    assert_eq!(seen(false, &[ALLOW_HTTP]), []);
    assert_eq!(seen(true, &[]), []);
}
