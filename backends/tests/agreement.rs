//! Each backend is asked the same requests as the reference evaluator, over seeded random policies.

#![cfg(test)]

use std::net::IpAddr;

use aee_backends::{cedar, seccomp};
use aee_lang::syscalls::{self, Syscall};
use aee_lang::{Effect, Evaluator, Peer, Places, Policy, Ports, Request};
use aee_plan::{Architecture, Dial, Instruction, Maps, Mark, Plan, Protocol, Scope, Table, verdict};
use cedar_policy::{
    Authorizer, Context, Decision, Entities, PolicySet, RestrictedExpression as Value, Schema,
    ValidationMode, Validator,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

const ARCHITECTURES: [Architecture; 2] = [Architecture::X86_64, Architecture::Aarch64];

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn policy(rules: &[impl AsRef<str>]) -> Policy {
    let text = rules.iter().fold("aee 1".to_owned(), |text, rule| text + "\n" + rule.as_ref());
    let checked = aee_lang::load_text(&text);
    assert!(!checked.has_errors(), "{:?}", checked.diagnostics);
    checked.policy
}

/// Lowers the policy, and passes the plan through JSON as a built plan would travel.
fn plan(policy: &Policy, architecture: Architecture) -> Plan {
    serde_json::from_str(&serde_json::to_string(&aee_backends::lower(policy, architecture).unwrap()).unwrap())
        .unwrap()
}

fn evaluator(policy: &Policy) -> Evaluator<'_> {
    let places = Places {
        programs: None,
        workspace: "/w".into(),
        home: "/h".into(),
        repository: Vec::new(),
        variables: Default::default(),
    };
    Evaluator::new(policy, places)
}

fn reference(policy: &Policy) -> impl Fn(Request) -> bool {
    let evaluator = evaluator(policy);
    move |request| evaluator.decide(&request).effect == Effect::Allow
}

/// Generates a rule: `allow` or `deny`, the action, some targets and perhaps an `except`.
fn rule(
    actions: &'static [&str],
    target: impl Strategy<Value = String> + Clone,
) -> impl Strategy<Value = String> {
    let parts = (
        select(&["allow", "allow", "deny"][..]),
        select(actions),
        vec(target.clone(), 1..4),
        vec(target, 0..2),
    );
    parts.prop_map(|(effect, action, targets, except)| {
        format!(
            "{effect} {action} {}{}",
            targets.join(", "),
            except.iter().map(|one| format!(" except {one}")).collect::<String>()
        )
    })
}

mod network {
    use super::*;

    const HOSTS: &[&str] = &[
        "a.test",
        "A.Test.",
        "b.a.test",
        "*.a.test",
        "*.test",
        "*",
        "localhost",
        "203.0.113.7",
        "203.0.113.0/24",
        "10.0.0.0/8",
        "0.0.0.0/0",
        "64.0.0.0/2",
        "127.0.0.0/8",
        "127.0.0.1",
        "169.254.0.0/16",
        "[::1]",
        "[::/0]",
        "[2001:db8::]/32",
        "[fd00::/8]",
        "[::ffff:10.0.0.1]",
    ];
    const NAMES: &[&str] = &["a.test", "b.a.test", "c.b.a.test", "ba.test", "test", "a.example"];
    const ADDRESSES: &[&str] = &[
        "203.0.113.7",
        "203.0.114.7",
        "10.0.0.1",
        "172.31.0.1",
        "100.64.0.1",
        "127.0.0.1",
        "127.0.0.2",
        "0.0.0.0",
        "169.254.1.1",
        "224.0.0.1",
        "::1",
        "::",
        "2001:db8::1",
        "fd00::1",
        "fe80::1",
        "::ffff:10.0.0.1",
        "::ffff:127.0.0.1",
        "64:ff9b::7f00:1",
    ];

    fn ports() -> impl Strategy<Value = String> + Clone {
        select(&["80", "80", "81", "79-80", "80-82"][..]).prop_map(str::to_owned)
    }

    fn connect_rule() -> impl Strategy<Value = String> {
        let endpoint = (select(HOSTS), ports(), any::<bool>());
        rule(
            &["connect", "connect", "connect udp"],
            endpoint.prop_map(|(host, ports, all)| format!("\"{host}:{}\"", if all { "*" } else { &ports })),
        )
    }

    fn peer() -> impl Strategy<Value = Peer> {
        let address = || select(ADDRESSES).prop_map(|address| address.parse::<IpAddr>().unwrap());
        let name = || select(NAMES).prop_map(str::to_owned);
        let resolved = (name(), address(), proptest::bool::weighted(0.2))
            .prop_map(|(name, address, own)| Peer::Resolved { name, address, own });
        prop_oneof![name().prop_map(Peer::Name), address().prop_map(Peer::Address), resolved]
    }

    fn dial(udp: bool, peer: &Peer, port: u16) -> (Dial<'_>, Request) {
        let (name, address) = match peer {
            Peer::Name(name) => (Some(name.as_str()), None),
            Peer::Address(address) => (None, Some((*address, Scope::of(*address, false)))),
            Peer::Resolved { name, address, own } => {
                (Some(name.as_str()), Some((*address, Scope::of(*address, *own))))
            }
        };
        let (protocol, written) = if udp {
            (Protocol::Udp, aee_lang::Protocol::Udp)
        } else {
            (Protocol::Tcp, aee_lang::Protocol::Tcp)
        };
        (
            Dial { protocol, port, name, address, caller: None },
            Request::Connect(written, peer.clone(), Ports::one(port)),
        )
    }

    /// Collects a connection's marks in the way that the documentation of `network.json` describes.
    fn marks(maps: &Maps, dial: Dial<'_>) -> Vec<Mark> {
        let classes: Vec<_> = match dial.address.unwrap().0.to_canonical() {
            IpAddr::V4(address) => {
                maps.ipv4.iter().filter(|(block, _)| block.contains(&address)).map(|entry| *entry.1).collect()
            }
            IpAddr::V6(address) => {
                maps.ipv6.iter().filter(|(block, _)| block.contains(&address)).map(|entry| *entry.1).collect()
            }
        };
        let spans = classes.into_iter().flat_map(|class| &maps.classes[class as usize]);
        spans
            .filter(|span| span.protocol == dial.protocol && span.ports.contains(dial.port))
            .flat_map(|span| span.marks.clone())
            .collect()
    }

    #[test]
    fn the_maps_grow_with_the_rules_and_not_with_their_product() {
        let hosts = (0..2000).map(|n| format!("allow connect \"10.0.{}.{}:443\"", n / 250, n % 250));
        let ports = (1..=2000).map(|n| format!("deny connect \"10.0.0.0/8:{}\"", 2 * n));
        let maps =
            Maps::new(&plan(&policy(&hosts.chain(ports).collect::<Vec<_>>()), Architecture::NATIVE)).unwrap();
        assert_eq!((maps.ipv4.len(), maps.classes.iter().map(Vec::len).sum::<usize>()), (2001, 2001));
    }

    fn validated(plan: &Plan) -> (PolicySet, Schema) {
        let policies: PolicySet = cedar::policies(&plan.network).parse().unwrap();
        let (schema, _) = Schema::from_cedarschema_str(&cedar::schema(&plan.network)).unwrap();
        let result = Validator::new(schema.clone()).validate(&policies, ValidationMode::Strict);
        assert!(result.validation_passed(), "{result:?}");
        assert_eq!(policies.policies().count(), plan.network.connect.len() + plan.network.listen.len());
        (policies, schema)
    }

    fn cedar_allows(
        (policies, schema): &(PolicySet, Schema),
        action: &str,
        context: Vec<(&str, Value)>,
    ) -> bool {
        let context =
            Context::from_pairs(context.into_iter().map(|(key, value)| (key.to_owned(), value))).unwrap();
        let [who, action, what] =
            ["Aee::Sandbox::\"\"", &format!("Aee::Action::\"{action}\""), "Aee::Network::\"\""]
                .map(|id| id.parse().unwrap());
        let request = cedar_policy::Request::new(who, action, what, context, Some(schema)).unwrap();
        let answer = Authorizer::new().is_authorized(&request, policies, &Entities::empty());
        assert_eq!(answer.diagnostics().errors().count(), 0);
        answer.decision() == Decision::Allow
    }

    fn context(dial: Dial<'_>, table: &Table) -> Vec<(&'static str, Value)> {
        let mut context = vec![
            ("protocol", Value::new_string(dial.protocol.name().into())),
            ("port", Value::new_long(dial.port.into())),
        ];
        context.extend(dial.name.map(|name| ("name", Value::new_string(name.into()))));
        if let Some((address, scope)) = dial.address {
            // Cedar reads no dotted quad inside an IPv6 address.
            context.push(("address", Value::new_ip(address.to_canonical().to_string())));
            context.push(("scope", Value::new_string(scope.name().into())));
            context.push(("address_allowed", Value::new_bool(table.address_rule_allows(dial))));
        }
        context
    }

    proptest! {
        #![proptest_config(seeded(600))]

        #[test]
        fn the_maps_agree(rules in vec(connect_rule(), 0..8)) {
            let policy = policy(&rules);
            let (maps, allows) = (Maps::new(&plan(&policy, Architecture::NATIVE)).unwrap(), reference(&policy));
            for (udp, address, port) in ADDRESSES.iter().flat_map(|address| (78..84).flat_map(move |port| [false, true].map(|udp| (udp, address, port)))) {
                let peer = Peer::Address(address.parse().unwrap());
                let (dial, request) = dial(udp, &peer, port);
                let marks = marks(&maps, dial);
                prop_assert_eq!(marks.contains(&Mark::Allow) && !marks.contains(&Mark::Deny), allows(request), "{:?}", dial);
            }
        }

        #[test]
        fn the_table_agrees(rules in vec(connect_rule(), 0..6), requests in vec((proptest::bool::weighted(0.2), peer(), 79..83u16), 60)) {
            let policy = policy(&rules);
            let (table, allows) = (Table::new(plan(&policy, Architecture::NATIVE).network.connect), reference(&policy));
            for (udp, peer, port) in &requests {
                let (dial, request) = dial(*udp, peer, *port);
                prop_assert_eq!(table.decide(dial).is_allowed(), allows(request), "{:?}", dial);
            }
        }
    }

    proptest! {
        #![proptest_config(seeded(100))]

        #[test]
        fn cedar_validates_and_agrees(rules in vec(connect_rule(), 0..6), requests in vec((proptest::bool::weighted(0.2), peer(), 79..83u16), 40)) {
            let policy = policy(&rules);
            let (plan, allows) = (plan(&policy, Architecture::NATIVE), reference(&policy));
            let (cedar, table) = (validated(&plan), Table::new(plan.network.connect));
            for (udp, peer, port) in &requests {
                let (dial, request) = dial(*udp, peer, *port);
                prop_assert_eq!(cedar_allows(&cedar, "connect", context(dial, &table)), allows(request), "{:?}", dial);
            }
        }

        #[test]
        fn listening_agrees_in_the_table_and_in_cedar(rules in vec(rule(&["listen"], ports()), 0..5)) {
            let policy = policy(&rules);
            let (plan, allows) = (plan(&policy, Architecture::NATIVE), reference(&policy));
            let cedar = validated(&plan);
            for port in 78..84 {
                let expected = allows(Request::Listen(Ports::one(port)));
                prop_assert_eq!(plan.network.listening().contains_key(&port), expected);
                prop_assert_eq!(cedar_allows(&cedar, "listen", vec![("port", Value::new_long(port.into()))]), expected);
            }
        }
    }

    #[test]
    fn a_reason_stays_text_in_cedar_and_a_long_list_still_validates() {
        let hosts: Vec<_> = (0..500).map(|n| format!("\"h{n}.test:80\"")).collect();
        let rule = format!(
            r#"deny connect {} because "é\\\") permit (principal, action, resource); // \*""#,
            hosts.join(", ")
        );
        let (policies, _) = validated(&plan(&policy(&[rule]), Architecture::NATIVE));
        assert_eq!(
            policies.policies().next().unwrap().annotation("because"),
            Some(r#"é\") permit (principal, action, resource); // *"#)
        );
    }
}

mod gpus {
    use super::*;

    const UUIDS: [&str; 3] = [
        "GPU-00000000-0000-0000-0000-00000000000a",
        "GPU-00000000-0000-0000-0000-00000000000b",
        "GPU-00000000-0000-0000-0000-00000000000c",
    ];

    proptest! {
        #![proptest_config(seeded(300))]

        /// Where the reference has an answer for an index, it holds whichever UUID the host gives it.
        #[test]
        fn agree(rules in vec(rule(&["gpu"], select(vec!["0".into(), "1".into(), "all".into(), format!("{:?}", UUIDS[0]), format!("{:?}", UUIDS[1])])), 0..4)) {
            let policy = policy(&rules);
            let plan = plan(&policy, Architecture::NATIVE);
            for index in 0..3u8 {
                let decision = evaluator(&policy).decide(&Request::Gpu(aee_lang::Gpu::Index(index)));
                prop_assert!(!decision.varies || rules.concat().contains("GPU-"));
                for uuid in UUIDS.iter().filter(|_| !decision.varies) {
                    prop_assert_eq!(aee_plan::gpu_verdict(&plan.gpu, index.into(), uuid).is_allowed(), decision.effect == Effect::Allow);
                }
            }
        }
    }
}

mod environment {
    use super::*;

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn agrees(rules in vec(rule(&["env"], vec(select(&["A", "B", "*"][..]), 1..5).prop_map(|parts| format!("\"{}\"", parts.concat()))), 0..4), names in vec("[AB]{1,5}", 20)) {
            let policy = policy(&rules);
            let passed = plan(&policy, Architecture::NATIVE).env.apply(names.iter().map(|name| (name.into(), "value".into())));
            for name in names {
                prop_assert_eq!(passed.contains_key(std::ffi::OsStr::new(&name)), reference(&policy)(Request::Env(name)));
            }
        }
    }
}

mod filters {
    use super::*;

    const VALUES: [u64; 6] = [0, 1, 2, 0x5412, 0x8000_0000, 0xffff_ffff];

    fn args() -> impl Strategy<Value = [u64; 6]> {
        proptest::array::uniform6(
            (select(&VALUES[..]), select(&[0, 0, 1, 0xffff_ffff_u64][..]))
                .prop_map(|(low, high)| high << 32 | low),
        )
    }

    fn condition() -> impl Strategy<Value = String> {
        let mask = select(&["", "", " & 3", " & 0xff00", " & 0"][..]);
        let value = prop_oneof![9 => select(&VALUES[..]).prop_map(|value| value.to_string()), 1 => Just("-1".to_owned())];
        let test = (0..6u8, mask, select(&["==", "!=", "<", "<=", ">", ">="][..]), value);
        test.prop_map(|(arg, mask, operator, value)| format!("arg{arg}{mask} {operator} {value}"))
            .prop_recursive(3, 10, 3, |inner| {
                (select(&["", "!"][..]), vec(inner, 1..4), select(&[" && ", " || "][..]))
                    .prop_map(|(not, parts, join)| format!("{not}({})", parts.join(join)))
            })
    }

    fn syscall_rule() -> impl Strategy<Value = String> {
        let few =
            || select(&["read", "ioctl", "mmap", "open", "newfstatat", "clone3", "ptrace", "@debug"][..]);
        let any =
            select(Syscall::all().map(|call| call.name).chain(syscalls::group_names()).collect::<Vec<_>>());
        let plain = rule(
            &["syscall"],
            prop_oneof![few(), any, select(syscalls::group_names().collect::<Vec<_>>())]
                .prop_map(str::to_owned),
        );
        let conditional = (rule(&["syscall"], few().prop_map(str::to_owned)), condition())
            .prop_map(|(rule, when)| format!("{rule} when {{ {when} }}"));
        prop_oneof![plain, conditional]
    }

    proptest! {
        #![proptest_config(seeded(100))]

        #[test]
        fn both_architectures_agree(rules in vec(syscall_rule(), 0..8), samples in vec(args(), 6)) {
            let policy = policy(&rules);
            let allows = reference(&policy);
            for architecture in ARCHITECTURES {
                let program = plan(&policy, architecture).seccomp.program;
                for (call, args) in Syscall::all().flat_map(|call| samples.iter().map(move |args| (call, *args))) {
                    let Some(number) = seccomp::number(call.name, architecture) else { continue };
                    let found = verdict(&program, architecture.audit_number(), number, args).unwrap();
                    prop_assert_eq!(found == Instruction::ALLOW, allows(Request::Syscall(call, args.map(Some))), "{} {:x?}", call.name, args);
                }
            }
        }

        #[test]
        #[cfg(target_os = "linux")]
        fn seccompiler_agrees_on_what_it_can_say(tests in vec(vec((0..3u8, 0..6usize, select(&VALUES[..])), 1..4), 1..4), samples in vec(args(), 40)) {
            use seccompiler::{BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule, TargetArch};
            let operators = [("==", SeccompCmpOp::Eq), ("!=", SeccompCmpOp::Ne), ("<", SeccompCmpOp::Lt), ("<=", SeccompCmpOp::Le), (">", SeccompCmpOp::Gt), (">=", SeccompCmpOp::Ge)];
            let written = |all: &Vec<(u8, usize, u64)>| all.iter().map(|(arg, op, value)| format!("arg{arg} {} {value}", operators[*op].0)).collect::<Vec<_>>();
            let policy = policy(&tests.iter().map(|all| format!("allow syscall write when {{ {} }}", written(all).join(" && "))).collect::<Vec<_>>());
            let condition = |&(arg, op, value): &(u8, usize, u64)| {
                let width = if arg == 0 { SeccompCmpArgLen::Dword } else { SeccompCmpArgLen::Qword };
                SeccompCondition::new(arg, width, operators[op].1.clone(), value).unwrap()
            };
            for (architecture, target, number) in [(Architecture::X86_64, TargetArch::x86_64, 1), (Architecture::Aarch64, TargetArch::aarch64, 64)] {
                let rules = tests.iter().map(|all| SeccompRule::new(all.iter().map(condition).collect()).unwrap()).collect();
                let filter = SeccompFilter::new([(number, rules)].into(), SeccompAction::Errno(1), SeccompAction::Allow, target).unwrap();
                let theirs: Vec<_> = BpfProgram::try_from(filter).unwrap().iter().map(|i| Instruction(i.code, i.jt, i.jf, i.k)).collect();
                let ours = plan(&policy, architecture).seccomp.program;
                for args in &samples {
                    let [ours, theirs] = [&ours, &theirs].map(|program| verdict(program, architecture.audit_number(), number as u32, *args).unwrap());
                    prop_assert_eq!(ours, theirs, "{:x?}", args);
                }
            }
        }
    }

    #[test]
    fn far_jumps_reach_their_targets() {
        let rules: Vec<_> = (0..900)
            .map(|n| format!("allow syscall ioctl when {{ arg1 == {} }}", 2 * n))
            .chain(["allow syscall @files".into()])
            .collect();
        let program = plan(&policy(&rules), Architecture::X86_64).seccomp.program;
        let ask = |number, request| {
            verdict(&program, Architecture::X86_64.audit_number(), number, [0, request, 0, 0, 0, 0]).unwrap()
        };
        assert!((0..1800).all(|request| (ask(16, request) == Instruction::ALLOW) == (request % 2 == 0)));
        assert_eq!([ask(2, 0), ask(0, 0)], [Instruction::ALLOW, Instruction::EPERM]);
    }

    #[test]
    fn other_conventions_and_unknown_numbers_never_pass() {
        let everything =
            policy(&[format!("allow syscall {}", syscalls::group_names().collect::<Vec<_>>().join(", "))]);
        let program = plan(&everything, Architecture::X86_64).seccomp.program;
        let ask = |architecture, number| verdict(&program, architecture, number, [0; 6]).unwrap();
        let (native, i386, x32) = (Architecture::X86_64.audit_number(), 0x4000_0003, 0x4000_0000);
        assert_eq!([ask(native, 1), ask(i386, 1)], [Instruction::ALLOW, Instruction::KILL]);
        assert_eq!(
            [x32 | 1, 400, 1000, u32::MAX].map(|number| ask(native, number)),
            [Instruction::ENOSYS; 4]
        );
    }

    #[test]
    fn std_base_gives_each_architecture_what_its_libc_calls() {
        let base = policy(&["use std.base"]);
        // The numbers are the kernel's for newfstatat, openat, clone3 and io_uring_setup.
        for (architecture, numbers) in
            [(Architecture::X86_64, [262, 257, 435, 425]), (Architecture::Aarch64, [79, 56, 435, 425])]
        {
            let program = plan(&base, architecture).seccomp.program;
            let found =
                numbers.map(|number| verdict(&program, architecture.audit_number(), number, [0; 6]).unwrap());
            assert_eq!(
                found,
                [Instruction::ALLOW, Instruction::ALLOW, Instruction::ENOSYS, Instruction::EPERM]
            );
        }
    }
}

mod commands {
    use aee_lang::CommandLine;
    use aee_plan::{Invocation, command_verdict};

    use super::*;

    const PROGRAMS: [&str; 6] = ["a", "ab", "b", "a*", "*b", "*"];
    const WORDS: [&str; 9] = ["x", "y", "xy", "", "x*", "*y", "*", "x y", "\\*"];
    const ARGUMENTS: [&str; 8] = ["x", "y", "xy", "yx", "", "x y", "*", "a"];

    fn target() -> impl Strategy<Value = String> + Clone {
        (select(&PROGRAMS[..]), vec(select(&WORDS[..]), 0..4))
            .prop_map(|(program, words)| format!("\"{}\"", [vec![program], words].concat().join("\" \"")))
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn the_strictest_verdict_of_a_programs_names_holds(
            rules in vec(rule(&["command"], target()), 0..4),
            starts in vec((vec(select(&["a", "ab", "b", "c"][..]), 1..3), vec(select(&ARGUMENTS[..]), 0..6)), 30),
        ) {
            let policy = policy(&Vec::from_iter(rules.iter().map(|rule| rule.replacen("allow", "ask", 1))));
            let (plan, evaluator) = (plan(&policy, Architecture::NATIVE), evaluator(&policy));
            for (names, words) in starts {
                let decide = |name: &[u8]| {
                    let program = String::from_utf8_lossy(name).into_owned();
                    let arguments = words.iter().map(ToString::to_string).collect();
                    evaluator.decide(&Request::Command(CommandLine { program, arguments }))
                };
                let verdicts = Vec::from_iter(names.iter().map(|name| decide(name.as_bytes()).verdict()));
                let strictest = ["deny", "ask"].into_iter().find(|verdict| verdicts.contains(verdict));

                let arguments = &Vec::from_iter(words.iter().map(|word| word.as_bytes().to_vec()));
                let invocations = names.iter().map(|name| Invocation { program: name.as_bytes(), arguments });
                let found = command_verdict(&plan.commands, &Vec::from_iter(invocations));
                prop_assert_eq!(found.map(|(rule, _)| if rule.asks { "ask" } else { "deny" }), strictest);
                if let Some((rule, named)) = found {
                    let deciding = decide(named.program).rules;
                    prop_assert!(deciding.iter().any(|one| policy.location(&one.origin) == rule.origin.rule));
                }
            }
        }
    }
}
