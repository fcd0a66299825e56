//! `aeepc export`, under runc and against Kubernetes' schemas.

use aee_lab::User;
use serde_json::{Value, json};

use crate::support::{AGENT, Lab, Run, SCHEMAS, WORK, needs, needs_root};

const RUN: &str = "mkdir -p ~/bundle/rootfs; cd ~/bundle; exec runc --root ~/runc run aee-test-$$";

/// Runs a script in the container that `rules` are exported as.
#[track_caller]
fn in_container(lab: &Lab, rules: &str, script: &str) -> Run {
    lab.write("policy.aee", format!("aee 1\n{rules}\n")).unwrap();
    let export =
        ["export", "--to", "oci", "policy.aee", "--", "bash", "-c", &format!("echo started; {script}")];
    let exported = Run::of(lab.command("aeepc").args(export).env("TOKEN", "a-canary"));
    assert!(!exported.stdout.contains("a-canary"));
    lab.write("../bundle/config.json", exported.ok()).unwrap();
    lab.try_host(RUN).started()
}

#[test]
fn runc_holds_the_file_rules() {
    needs!("runc");
    let lab = Lab::repository(
        "mkdir -p a/b keys; echo 1 > a/b/.env; echo 2 > keys/id; echo 3 > keys/public; echo 4 > real; ln -s ../real a/.env",
    );
    let lab = lab.file("../notes", "5\n").file("../token", "6\n");
    let script = "cat a/b/.env keys/id keys/public real ~/notes ~/token
        for file in new .git/hooks/x ~/notes; do echo x >> $file && echo ${file##*/}; done; mv a c && mv c a && echo moved";
    let rules = format!(
        "{AGENT}allow read \"~/notes\", \"~/token\"\nsecret a = file \"~/token\"\nallow env \"TOKEN\"\n\
                         deny read \"./**/.env\", \"./keys\" except \"./keys/public\""
    );
    in_container(&lab, &rules, script).prints("3\n5\nnew\n");
    in_container(&lab, &rules, "echo >> policy.aee").exits(1).says("Read-only");
    in_container(&lab, &format!("{WORK}allow write \"~\""), script)
        .prints("1\n2\n3\n4\n5\n6\nnew\nx\nnotes\nmoved\n");

    lab.host("ln -s ~/token planted");
    in_container(&lab, &format!("{WORK}allow read \"./planted\""), "cat planted").exits(1).prints("");
}

#[test]
fn export_asks_the_users_git_and_never_one_in_the_workspace() {
    needs!("git");
    let lab = Lab::repository("mkdir own-hooks").file("bin/git", "#!/bin/sh\ntouch ~/ran");
    lab.write("policy.aee", "aee 1\nuse std.agent\n").unwrap();
    lab.host("git config core.hooksPath own-hooks; chmod +x bin/git");
    let exported = lab.host("PATH=$PWD/bin:$PATH aeepc export --to oci policy.aee -- true");
    assert!(exported.contains("own-hooks") && !lab.has("../ran"));
    lab.host("PATH=$PWD/bin:$PATH git");
    assert!(lab.has("../ran"), "control");
}

#[test]
fn runc_holds_a_deny_under_every_name_that_a_file_has() {
    needs!("runc");
    let lab = Lab::repository(
        "mkdir -p hk closed ../dot/cfg; echo 1 > closed/.env; echo 2 > ../dot/cfg/token; ln -s dot/cfg ../.cfg; touch hk/hook",
    );
    lab.host("git config core.hooksPath hk; chmod 311 closed");
    let script = "cat closed/.env ~/.cfg/token; /bin/whoami > /dev/null && echo 3; cp /bin/echo /tmp; /tmp/echo 4; echo >> hk/hook && echo 5";
    let denies = "use std.protect\ndeny read \"./**/.env\", \"~/dot/cfg/token\"\ndeny exec \"/usr/bin/whoami\", \"/tmp\" except \".\"";
    for grants in ["\"~/.cfg\"", "\"/\", \"~\""] {
        let rules = format!("{WORK}allow read {grants}\n");
        in_container(&lab, &rules, script).prints("1\n2\n3\n4\n5\n");
        in_container(&lab, &(rules + denies), script).prints("");
    }
    lab.host("chmod 755 closed");
}

#[test]
fn runc_holds_conditions_on_system_calls_as_the_shim_does() {
    needs!("runc", "python3");
    let script = r#"
import ctypes, errno, threading
libc = ctypes.CDLL(None, use_errno=True)
denied = lambda result: "x" if result < 0 and ctypes.get_errno() == errno.EPERM else "."
print(*(denied(libc.dup2(0, n)) for n in range(10, 40)), *(denied(libc.ioctl(0, ctypes.c_ulong(n), 0)) for n in [0x5412, 0x5413, 0x100005412]))
threading.Thread(target=print, args=[denied(libc.socket(40, 1, 0)) + denied(libc.socket(2, 1, 0))]).start()"#;
    let lab = Lab::new();
    let rules = format!(
        "{WORK}deny syscall dup2, dup3 when {{ arg1 >= 13 && arg1 < 30 && arg1 & 3 != 1 || arg1 == 35 }}"
    );
    let expected = lab.python(&rules, script).ok();
    assert!(expected.starts_with(". . . . x x x . x") && expected.ends_with("x . x\nx.\n"), "{expected}");
    assert_eq!(in_container(&lab, &rules, "python3 script.py").ok(), expected);
    // The profile comes back with the same meaning.
    lab.host(
        "aeepc export --to seccomp policy.aee > a.json && aeepc import --from seccomp a.json > back.aee",
    );
    lab.host("echo 'allow write, exec \".\"' >> back.aee; aeepc diff policy.aee back.aee && aeepc diff back.aee policy.aee");
}

#[test]
fn runc_holds_the_limits() {
    needs!("runc");
    needs_root!();
    let lab = Lab::of(User::Caller);
    let script = "for n in {1..20}; do sleep 1 & done 2> /dev/null; wait; python3 -c 'b\"x\" * (200 << 20)' && echo fits";
    in_container(&lab, WORK, script).prints("fits\n");
    in_container(&lab, &format!("{WORK}limit memory 64MiB\nlimit cpu 1\nlimit processes 64"), script)
        .prints("");
}

const POD: &str = r#"use std.agent
secret key = env "TOKEN"
allow git fetch "https://forge.example/acme/app" with key
allow connect "10.0.0.0/8:8000-8100" except "10.1.0.0/16" trusted
allow connect udp "192.0.2.1:53" trusted
deny connect udp "192.0.2.0/24"
deny read "./**/.env"
limit memory 512MiB
limit cpu 1.5
limit time 90s
"#;

fn manifests(lab: &Lab, rules: &str, words: &str) -> Value {
    lab.policy(rules);
    lab.host(&format!("aeepc export --to kubernetes ../../policy.aee {words} > all.yaml"));
    let read = "import json, yaml; print(json.dumps({one['kind']: one for one in yaml.safe_load_all(open('all.yaml'))}))";
    serde_json::from_str(&lab.host(&format!("PYTHONPATH={SCHEMAS} /usr/bin/python3 -c \"{read}\""))).unwrap()
}

#[test]
fn manifests_have_kubernetes_own_types() {
    needs!(SCHEMAS);
    let lab = Lab::new();
    let validate = |edit: &str| {
        let check = format!(
            "PYTHONPATH={SCHEMAS} /usr/bin/python3 -m kubernetes_validate --strict -k 1.37 edited.yaml"
        );
        lab.try_host(&format!("sed '{edit}' all.yaml > edited.yaml; {check}"))
    };
    let all = manifests(
        &lab,
        &format!("{POD}allow gpu 0, 2"),
        "--runtime-class gvisor --name box -- y 1_0 2001-01-01 '$(TOKEN)' $'a\\n---\\u0085'",
    );
    assert_eq!(validate("").ok().matches("INFO").count(), 3);
    assert_ne!(validate("s/hostUsers/hostUser/").status, 0, "control");
    let (pod, egress) = (&all["Pod"]["spec"], &all["NetworkPolicy"]["spec"]["egress"]);
    let container = &pod["containers"][0];
    assert_eq!(container["args"], json!(["y", "1_0", "2001-01-01", "$$(TOKEN)", "a\n---\u{85}"]));
    assert_eq!(
        container["resources"]["limits"],
        json!({ "memory": "512Mi", "cpu": "1500m", "nvidia.com/gpu": "2" })
    );
    assert_eq!((&pod["runtimeClassName"], &pod["activeDeadlineSeconds"]), (&json!("gvisor"), &json!(90)));
    let block = json!({ "to": [{ "ipBlock": { "cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"] } }], "ports": [{ "protocol": "TCP", "port": 8000, "endPort": 8100 }] });
    assert_eq!((egress.as_array().unwrap().len(), &egress[1]), (3, &block));

    let closed = &manifests(&lab, AGENT, "")["NetworkPolicy"]["spec"];
    assert_eq!((&closed["egress"], &closed["policyTypes"]), (&json!([]), &json!(["Ingress", "Egress"])));
    validate("").exits(0);
}

/// As near to a pod as runc comes: its command, plan, user, profile and lack of capabilities.
#[test]
fn the_pods_entry_point_runs_under_the_nodes_profile() {
    needs!("runc", SCHEMAS);
    needs_root!();
    let lab = Lab::of(User::Caller).file("../volume/.env", "key\n");
    let all = manifests(
        &lab,
        POD,
        "-- bash -c 'echo started; cat .env; echo $TOKEN | grep -c real; echo made > new; cat new'",
    );
    let (pod, container) = (&all["Pod"]["spec"], &all["Pod"]["spec"]["containers"][0]);
    lab.write("../plan/plan.json", all["ConfigMap"]["data"]["plan.json"].as_str().unwrap()).unwrap();
    let export = |words: &str| {
        serde_json::from_str::<Value>(&lab.host(&format!("chmod 777 ~/volume; aeepc export --to {words}")))
            .unwrap()
    };
    let mut config = export("oci std.base");
    let bind = |source: std::path::PathBuf, at: &str| json!({ "destination": at, "type": "bind", "source": source, "options": ["bind"] });
    config["mounts"].as_array_mut().unwrap().extend([
        bind(lab.home().join("volume"), "/workspace"),
        bind(lab.home().join("plan"), "/etc/aee"),
        bind(lab.root().join("bin"), "/opt/aee"),
        json!({ "destination": "/home/agent", "type": "tmpfs", "source": "tmpfs" }),
    ]);
    let (process, user) = (&mut config["process"], &pod["securityContext"]["runAsUser"]);
    process["args"] = [&container["command"], &container["args"]]
        .iter()
        .flat_map(|words| words.as_array().unwrap().clone())
        .collect();
    (process["user"], process["cwd"]) =
        (json!({ "uid": user, "gid": user }), container["workingDir"].clone());
    process["env"] = json!(["HOME=/home/agent", "PATH=/opt/aee:/usr/bin", "TOKEN=real-token"]);
    (config["linux"]["maskedPaths"], config["linux"]["readonlyPaths"]) = (json!([]), json!([]));
    lab.write("../bundle/config.json", config.to_string()).unwrap();
    assert!(lab.try_host(RUN).started().fell_back);

    config["linux"]["seccomp"] = export("kubernetes-seccomp ../../policy.aee");
    lab.write("../bundle/config.json", config.to_string()).unwrap();
    assert!(!lab.try_host(RUN).started().prints("0\nmade\n").says(".env: Permission denied").fell_back);
}
