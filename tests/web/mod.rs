//! Inspected rules, with real tools against the mock sites that the lab's `sites.py` describes.

mod a2a;
mod additions;
mod agreement;
mod asking;
mod aws;
mod bad_input;
mod browsers;
mod dependencies;
mod drafts;
mod examples;
mod explanations;
mod forges;
mod git;
mod go;
mod graphql;
mod http;
mod init;
mod labels;
mod labels_on_files;
mod lasso;
mod learn;
mod load;
mod logins;
mod maven;
mod mcp;
mod mcp_skills;
mod mcp_stdio;
mod models;
mod node_managers;
mod older;
mod packages;
mod pins;
mod proxy;
mod python_indexes;
mod registries;
mod reload;
mod report;
mod responses;
mod secret_sources;
mod secrets;
mod settings;
mod trust;
mod undecided;
mod websockets;
mod wrap;

/// The same tests, where there are no namespaces.
#[expect(clippy::duplicate_mod, reason = "the module's name chooses the mode")]
#[path = "."]
mod landlock_only {
    use super::{KEY, Web, packages, web};
    mod additions;
    mod aws;
    mod browsers;
    mod dependencies;
    mod examples;
    mod explanations;
    mod git;
    mod go;
    mod labels;
    mod labels_on_files;
    mod logins;
    mod maven;
    mod node_managers;
    mod proxy;
    mod registries;
    mod secret_sources;
    mod settings;
    mod trust;
    mod undecided;
}

use std::process::Command;

use aee_lab::{User, canary};
use serde_json::Value;

use crate::support::{GIT, Lab, Live, Run, WORK};

/// Leaves the test if the lab's network cannot be built.
macro_rules! web {
    () => {{
        crate::support::needs_network!();
        crate::web::Web::on(crate::support::Lab::new().networked())
    }};
}
use web;

/// The secret `key`, which is the account acme's token on the forge.
const KEY: &str = "secret key = env \"TOKEN\"\n";

pub struct Web {
    lab: Lab,
    token: String,
}

impl std::ops::Deref for Web {
    type Target = Lab;
    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl Web {
    fn on(lab: Lab) -> Self {
        let token = canary();
        lab.write("../../net/tokens", format!("{token} acme\nstrangers-token stranger\n")).unwrap();
        Self { lab, token }
    }

    /// For toolchains that only the caller can read.
    fn as_caller() -> Self {
        Self::on(Lab::of(User::Caller).networked())
    }

    /// The shim trusts the lab's authority, and has the token in its environment.
    fn shim(&self, rules: &str, flags: &[&str], script: &str) -> Command {
        let mut shim = self.lab.shim(
            &format!("{WORK}{rules}"),
            flags,
            &["bash", "-c", &format!("echo started\n{script}")],
        );
        shim.env("SSL_CERT_FILE", self.root().join("net/cert.pem")).env("TOKEN", &self.token);
        shim
    }

    #[track_caller]
    fn run(&self, rules: &str, script: &str) -> Run {
        Run::of(&mut self.shim(rules, &[], script)).started()
    }

    fn live(&self, rules: &str, script: &str) -> Live {
        Live::start(&mut self.shim(rules, &[], script))
    }

    /// The status of each of these curl command lines, all in one sandbox.
    #[track_caller]
    fn statuses(&self, rules: &str, lines: &[&str]) -> Vec<u16> {
        let script: String = lines
            .iter()
            .map(|line| format!("curl -gs -o /dev/null -w '%{{http_code}}\\n' --path-as-is {line}\n"))
            .collect();
        self.run(rules, &script).stdout.lines().map(|status| status.parse().unwrap()).collect()
    }

    /// Each line must get its status, and exactly those that get 200 must reach a server.
    #[track_caller]
    fn expect(&self, rules: &str, cases: &[(u16, &str)]) {
        self.take_requests();
        let found = self.statuses(rules, &cases.iter().map(|case| case.1).collect::<Vec<_>>());
        assert_eq!(
            found.into_iter().zip(cases).map(|(status, case)| (status, case.1)).collect::<Vec<_>>(),
            cases
        );
        let reached = self.take_requests();
        assert_eq!(reached.len(), cases.iter().filter(|case| case.0 == 200).count(), "{reached:#?}");
    }

    /// What reached the sites since the last call.
    fn take_requests(&self) -> Vec<Value> {
        let requests = self.events("../../net/requests");
        self.write("../../net/requests", "").unwrap();
        requests
    }

    fn take_text(&self) -> String {
        Value::from(self.take_requests()).to_string()
    }

    /// Gives the forge acme/app, acme/other and stranger/drop, and makes the workspace a clone of the first.
    fn with_forge(self) -> Self {
        self.host(&format!(
            "{GIT} && git init -q && echo text > README && git add -A && git commit -qm first
             for name in acme/app acme/other stranger/drop; do git clone -q --bare . ../../net/forge/$name.git; done
             git remote add origin https://forge.test/acme/app.git && git update-ref refs/remotes/origin/main HEAD"
        ));
        self
    }

    fn refs(&self, repository: &str) -> String {
        self.host(&format!(
            "git -C ../../net/forge/{repository}.git for-each-ref --format='%(refname:lstrip=1) %(subject)'"
        ))
    }

    /// Starts one of the scripts in `sdks` as echo.test:9443, with the lab's certificate. It lasts as long as the result.
    fn sdk_server(&self, sdks: &str, script: &str) -> Live {
        self.write("../../net/server.py", script).unwrap();
        let script = format!(
            "echo starting; cd ../../net; PYTHONPATH={sdks} exec /usr/bin/python3 server.py 2> server.log"
        );
        let server = Live::start(self.far_command("bash").args(["-c", &script]));
        let ready = "curl -sk --retry 120 --retry-delay 1 --retry-connrefused https://echo.test:9443";
        assert_eq!(self.try_host(ready).status, 0, "{}", self.read("../../net/server.log"));
        server
    }

    /// Runs such a script in the sandbox.
    #[track_caller]
    fn sdk_client(&self, sdks: &str, rules: &str, script: &str, arguments: &str) -> Run {
        self.write("client.py", script).unwrap();
        let run = self.run(rules, &format!("PYTHONPATH={sdks} /usr/bin/python3 client.py {arguments}"));
        run.exits(0);
        run
    }

    /// Starts verdaccio as npm.test, with each `name@version` published. It lasts as long as the result.
    fn verdaccio(&self, packages: &[&str]) -> Live {
        let config = "storage: ./storage\nuplinks: {}\nweb: {enable: false}\nlog: {type: stdout, level: http}\n\
                      packages: {'**': {access: $all, publish: $all}}\n";
        self.write("../../net/verdaccio/config.yaml", config).unwrap();
        let script =
            "echo starting; cd ../../net/verdaccio; exec verdaccio -c config.yaml -l 127.0.0.1:4873 > log";
        let server = Live::start(self.far_command("bash").args(["-c", script]));
        Run::of(
            self.far_command("curl")
                .args("-s --retry 120 --retry-delay 1 --retry-connrefused 127.0.0.1:4873/-/ping".split(' ')),
        )
        .ok();
        for package in packages {
            let (name, version) = package.rsplit_once('@').unwrap();
            let manifest = serde_json::json!({ "name": name, "version": version, "scripts": { "postinstall": "test ! -f ../../hook.sh || bash ../../hook.sh" } });
            self.write("../package/package.json", manifest.to_string()).unwrap();
            self.write("../package/index.js", format!("module.exports = '{package}'")).unwrap();
            self.host("cd ../package && npm publish -s --tag latest --cafile ../../net/cert.pem --registry https://npm.test --//npm.test/:_authToken=any");
        }
        self.write(".npmrc", "registry=https://npm.test\n").unwrap();
        self.take_requests();
        server
    }
}

impl Run {
    #[track_caller]
    pub fn shows(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text), "expected {text:?} in {self:#?}");
        self
    }
}
