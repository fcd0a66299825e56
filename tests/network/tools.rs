//! Real work with real tools, unchanged and with no proxy variables.

use std::process::Command;

use aee_lab::User;

use crate::support::{AGENT, GIT, Lab, Run, needs, needs_network};

const WEB: &str = "use std.agent\nallow connect \"api.test:80\", \"api.test:443\"\n";

#[test]
fn bash_and_the_usual_utilities() {
    let script = "set -e; diff <(echo a) <(cat <<< a); mkfifo pipe; echo b > pipe & cat pipe; t=$(mktemp -d); echo c > $t/f; tar cf a.tar -C $t f; \
                  tar xf a.tar; awk '{ print }' f; head -c 9 /dev/urandom | wc -c; echo d > /dev/stdout | cat; bash -lc 'echo e'; nproc > /dev/null";
    assert_eq!(Run::quietly(Lab::new().shell(AGENT, script)), "b\nc\n9\nd\ne\n");
}

#[test]
fn cc_and_make() {
    needs!("cc", "make");
    let source = "#include <pthread.h>\n#include <stdio.h>\nvoid *say(void *s) { puts(s); return 0; }\n\
                  int main(void) { pthread_t t; pthread_create(&t, 0, say, \"built\"); return pthread_join(t, 0); }\n";
    let lab = Lab::new().file("main.c", source);
    assert_eq!(
        Run::quietly(lab.shell(
            AGENT,
            "make -sj2 main LDLIBS=-pthread && ./main && cc main.c -pthread -o ${TMPDIR:-/tmp}/a && ${TMPDIR:-/tmp}/a"
        )),
        "built\nbuilt\n"
    );
}

#[test]
fn cargo() {
    needs!("cc", "git");
    let Ok(found) = Command::new("rustc").args(["--print", "sysroot"]).output() else {
        return crate::support::skip_for("rustc");
    };
    let toolchain = String::from_utf8(found.stdout).unwrap().trim().to_owned();
    // Only the caller may be able to read the toolchain.
    let lab = Lab::of(User::Caller);
    let script = format!(
        "PATH={toolchain}/bin:$PATH; cargo new -q app && cd app && echo 'fn main() {{}}' > build.rs && cargo test -q > /dev/null && cargo run -q"
    );
    assert_eq!(
        Run::quietly(lab.shell(&format!("{AGENT}allow exec \"{toolchain}\"\ncache \"~/.cargo\""), &script)),
        "Hello, world!\n"
    );
}

#[test]
fn python() {
    needs_network!();
    let program = r#"
import asyncio, getpass, multiprocessing, sqlite3, ssl, subprocess, urllib.request
if __name__ == "__main__":
    with multiprocessing.Pool(2) as pool: print(pool.map(abs, [-1, -2]))
    sqlite3.connect("db").executescript("pragma journal_mode=wal; create table t(a)")
    print(urllib.request.urlopen("https://api.test/page", context=ssl.create_default_context(cafile="cert.pem")).read())
    asyncio.run(asyncio.open_connection("api.test", 80))
    print(getpass.getuser(), subprocess.check_output(["echo", "child"]))"#;
    let lab = Lab::new().file("main.py", program).networked();
    lab.host("cp ../../net/cert.pem .");
    let run = lab.shell(WEB, "python3 -m venv --without-pip .venv && .venv/bin/python main.py");
    assert_eq!(Run::quietly(run), "[1, 2]\nb'the page\\n'\nlab b'child\\n'\n");
}

#[test]
fn node() {
    needs_network!();
    needs!("node");
    let program = r#"
import { execSync } from "node:child_process"; import { createServer } from "node:http"; import { networkInterfaces } from "node:os";
import { Worker } from "node:worker_threads"; import { once } from "node:events";
const server = createServer((_, reply) => reply.end("own\n")).listen(3000); await once(server, "listening");
for (const url of ["https://api.test/page", "http://localhost:3000"]) process.stdout.write(await (await fetch(url)).text());
await once(new Worker("", { eval: true }), "exit");
console.log(String(execSync("echo child")).trim(), "lo" in networkInterfaces()); process.exit();"#;
    let lab = Lab::new().file("main.mjs", program).networked();
    lab.host("cp ../../net/cert.pem .");
    assert_eq!(
        Run::quietly(lab.shell(WEB, "NODE_EXTRA_CA_CERTS=cert.pem node main.mjs")),
        "the page\nown\nchild true\n"
    );
}

#[test]
fn java() {
    needs_network!();
    needs!("java", "javac");
    let program = r#"
import java.net.*; import java.net.http.*;
public class Main { public static void main(String[] args) throws Exception {
  var request = HttpRequest.newBuilder(URI.create("http://api.test/page")).build();
  System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
  InetAddress.getLocalHost(); new ServerSocket(8080).close();
  System.out.println(new ProcessBuilder("true").start().waitFor());
} }"#;
    let lab = Lab::new().file("Main.java", program).networked();
    assert_eq!(Run::quietly(lab.shell(WEB, "javac Main.java && java Main")), "the page\n0\n");
}

#[test]
fn ssh_with_the_hosts_agent_and_git_over_it() {
    needs_network!();
    needs!("ssh", "sshd", "ssh-agent", "ssh-keygen", "git");
    let lab = Lab::repository(":");
    lab.host(r#"cd ../../net; printf '%s\n' "HostKey $PWD/host_key" "AuthorizedKeysFile $HOME/.ssh/id.pub" 'PidFile none' 'StrictModes no' > sshd_config"#);
    let lab = lab.networked();
    lab.host(
        "git clone -q --bare . ~/remote.git && mkdir ~/.ssh && ssh-keygen -qt ed25519 -N '' -f ~/.ssh/id \
         && echo forge.test $(cat ../../net/host_key.pub) > ~/.ssh/known_hosts",
    );
    let script = format!(
        "{GIT}; cat ~/.ssh/id; ssh -o BatchMode=yes forge.test echo remote && git push -q forge.test:remote.git HEAD:pushed"
    );
    let run = |rules: &str| {
        lab.policy(&format!(
            "{AGENT}allow read \"~/.ssh/known_hosts\"\nallow socket env \"SSH_AUTH_SOCK\"\n{rules}"
        ));
        let inside = "ssh-add -q ~/.ssh/id && aee-shim run -p ../../policy.aee -- bash -c \"$0\"";
        Run::of(lab.command("ssh-agent").env("TMPDIR", lab.root()).args(["bash", "-c", inside, &script]))
    };
    run("").prints("").says("allow connect \"forge.test:22\"");
    assert_eq!(Run::quietly(run("allow connect \"forge.test:22\"")), "remote\n");
    assert_eq!(lab.host("git -C ~/remote.git log --format=%s pushed"), "first\n");
}

#[test]
fn headless_chromium() {
    needs_network!();
    needs!("chromium");
    let page = "<p id=a></p><img src=http://other.test/beacon><script>fetch('/page').then(r => r.text()).then(t => a.textContent = 'got ' + t)</script>";
    let lab = Lab::new().file("../../net/www/app.html", page).networked();
    // Its own sandbox needs namespaces, which it is not given.
    let script = "chromium --headless --no-sandbox --virtual-time-budget=9000 --screenshot=shot.png --dump-dom http://api.test/app.html";
    let run = lab.shell(WEB, script);
    assert!(
        run.exits(0).says("denied connect \"other.test:80\"").stdout.contains("got the page"),
        "{run:#?}"
    );
    assert!(lab.host("head -c4 shot.png").ends_with("PNG") && !lab.seen().unwrap().contains("beacon"));
}

#[test]
fn calls_that_stay_inside_work() {
    needs!("python3");
    // What browsers and their like do to talk to their own helpers.
    let program = "import os, pty, socket\na, b = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)\n\
                   b.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1); socket.send_fds(a, [b'x'], [os.memfd_create('m')])\n\
                   print(len(b.recvmsg(1, 99)[1])); print(os.ttyname(pty.openpty()[1])[:9])";
    assert_eq!(
        Run::quietly(Run::of(&mut Lab::new().shim(AGENT, &[], &["python3", "-c", program]))),
        "2\n/dev/pts/\n"
    );
}
