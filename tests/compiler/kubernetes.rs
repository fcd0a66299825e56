//! `aeepc export --to kubernetes`, against Kubernetes' schemas and under runc. `.ci/cluster` uses a real kubelet.

use aee_lab::User;
use serde_json::{Value, json};

use super::export::RUN;
use crate::support::{AGENT, Lab, SCHEMAS, needs, needs_root};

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
        "--runtime-class kata --name box -- y 1_0 2001-01-01 '$(TOKEN)' '$$(TOKEN)' $'a\\n---\\u0085'",
    );
    assert_eq!(validate("").ok().matches("INFO").count(), 3);
    assert_ne!(validate("s/runAsUser/runUser/").status, 0, "control");
    let (pod, egress) = (&all["Pod"]["spec"], &all["NetworkPolicy"]["spec"]["egress"]);
    let container = &pod["containers"][0];
    assert_eq!(
        container["args"],
        json!(["y", "1_0", "2001-01-01", "$$(TOKEN)", "$$$$(TOKEN)", "a\n---\u{85}"])
    );
    assert_eq!(
        container["resources"]["limits"],
        json!({ "memory": "512Mi", "cpu": "1500m", "nvidia.com/gpu": "2" })
    );
    assert_eq!((&pod["runtimeClassName"], &pod["activeDeadlineSeconds"]), (&json!("kata"), &json!(90)));
    let block = json!({ "to": [{ "ipBlock": { "cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"] } }], "ports": [{ "protocol": "TCP", "port": 8000, "endPort": 8100 }] });
    assert_eq!((egress.as_array().unwrap().len(), &egress[1]), (3, &block));
    let lookups = json!({ "ports": [{ "protocol": "UDP", "port": 53 }, { "protocol": "TCP", "port": 53 }] });
    assert_eq!(egress[2], lookups, "the resolver need not be a pod");
    assert_eq!(pod["securityContext"]["seccompProfile"], json!({ "type": "RuntimeDefault" }));
    lab.try_host("aeepc export --to kubernetes std.agent --runtime-class gvisor")
        .exits(2)
        .prints("")
        .says("Landlock");

    let plain = manifests(&lab, POD, "")["Pod"]["spec"].clone();
    assert_eq!(manifests(&lab, POD, "--kind sandbox")["Sandbox"]["spec"]["podTemplate"]["spec"], plain);
    let all = manifests(&lab, POD, "--kind job");
    let template = &all["Job"]["spec"]["template"];
    assert_eq!(template["spec"], plain);
    assert_eq!(template["metadata"]["labels"], all["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]);
    assert_eq!(validate("").ok().matches("INFO").count(), 3);

    let closed = &manifests(&lab, AGENT, "")["NetworkPolicy"]["spec"];
    assert_eq!((&closed["egress"], &closed["policyTypes"]), (&json!([]), &json!(["Ingress", "Egress"])));
    validate("").exits(0);
}

#[test]
fn the_pods_first_container_brings_the_lockfiles_and_keeps_those_that_are_there() {
    needs!(SCHEMAS);
    let lab = Lab::new()
        .file("api/requirements.txt", "a==1\n-r ../base.txt\n")
        .file("base.txt", "b==2\n")
        .file("../private.txt", "c==3\n")
        .file("../pod/workspace/base.txt", "own\n");
    lab.host("ln -s ../private.txt linked.txt");
    lab.write("login.txt", "--index-url https://user:password@index.example/simple\nd==4\n").unwrap();
    lab.write("loose.txt", "e\n").unwrap();
    let rules = r#"allow pip install "https://index.example/simple" locked "./api/requirements.txt", "./linked.txt",
        "./login.txt", "./loose.txt""#;
    let all = manifests(&lab, rules, "2> notes");
    let notes = lab.read("notes");
    for reason in ["linked.txt\" is left out", "has a URL with a login", "loose.txt\" is left out"] {
        assert!(notes.contains(reason), "{notes}");
    }

    let packed = all["ConfigMap"]["binaryData"].as_object().unwrap();
    assert_eq!(packed.len(), 2);
    for (key, text) in packed {
        lab.host(&format!("mkdir -p ~/pod/etc/aee; echo {text} | base64 -d > ~/pod/etc/aee/{key}"));
    }
    let container = &all["Pod"]["spec"]["initContainers"][0];
    let words = |key: &str| container[key].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
    let paths = words("args").map(|path| lab.home().join(format!("pod{path}")));
    aee_lab::finish(lab.command("env").args(words("command")).args(paths)).unwrap();
    assert_eq!(
        lab.host("cd ~/pod/workspace; cat api/requirements.txt base.txt"),
        "a==1\n-r ../base.txt\nown\n"
    );

    let claimed = manifests(&lab, rules, "--claim work");
    assert_eq!(claimed["ConfigMap"]["binaryData"], json!({}));
    assert_eq!(claimed["Pod"]["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"], "work");
}

#[test]
fn an_export_within_a_ceiling_has_its_denies_or_is_refused() {
    let lab = Lab::new()
        .file("ceiling.aee", "aee 1\nuse std.agent\ndeny read \"/srv/keys\"\n")
        .file("wide.aee", "aee 1\nuse std.agent\nallow listen 3000\n");
    let export = |words: &str| lab.try_host(&format!("aeepc export --to kubernetes --arch aarch64 {words}"));
    assert!(export("std.agent --within ceiling.aee").ok().contains("ceiling.aee:3"));
    assert!(export("wide.aee").ok().contains("kind: Pod"), "control");
    export("wide.aee --within ceiling.aee").exits(1).prints("").says("wide.aee:3");
    lab.try_host("aeepc export --to oci std.agent --within ceiling.aee").exits(2).prints("");
}

/// As near to a pod as runc comes: its command, plan, user, profile and lack of capabilities.
#[test]
fn a_pod_with_namespaces_needs_the_nodes_profile() {
    needs!("runc", SCHEMAS);
    needs_root!();
    let lab = Lab::of(User::Caller).file("../volume/.env", "key\n");
    let all = manifests(
        &lab,
        POD,
        "--isolation namespaces -- bash -c 'echo started; cat .env; echo $TOKEN | grep -c real; echo made > new; cat new'",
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
        json!({ "destination": "/home/agent", "type": "tmpfs", "source": "tmpfs", "options": ["uid=10000"] }),
        json!({ "destination": "/var/log/aee", "type": "tmpfs", "source": "tmpfs", "options": ["uid=10000"] }),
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
    lab.try_host(RUN).exits(125).prints("");

    config["linux"]["seccomp"] = export("kubernetes-seccomp ../../policy.aee");
    lab.write("../bundle/config.json", config.to_string()).unwrap();
    assert!(!lab.try_host(RUN).started().prints("0\nmade\n").says(".env: Permission denied").fell_back);
}
