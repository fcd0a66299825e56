//! Chromium trusts the gateway, by itself and under Playwright, and still checks certificates.

use super::{Web, web};
use crate::support::{Live, Run, needs};

const PAGE: &str = "allow http GET \"https://echo.test/a\"\n";
const PLAYWRIGHT: &str = "/usr/local/lib/aee-sdks/playwright/node_modules/playwright-core";
/// This build reads no managed policy. It is the kind that Playwright downloads.
const SHELL: &str = "chromium-headless-shell";

/// Waits for the lab's link-local address. Chromium gives up on a request if an address changes during it.
fn settle(web: &Web) {
    let is_settled = || web.host("ip -6 -o address show dev near scope link -tentative").contains("fe80");
    crate::support::eventually("the lab's addresses", is_settled);
}

fn show(browser: &str) -> String {
    format!("{browser} --headless --no-sandbox --dump-dom https://echo.test/a 2> /dev/null | grep -c '>ok$'")
}

#[test]
fn playwright_loads_an_inspected_page_and_is_refused_an_unknown_certificate() {
    needs!("node", "chromium", SHELL, PLAYWRIGHT);
    let web = web!();
    web.host("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own -addext subjectAltName=DNS:chat.test -keyout key.pem -out own.pem");
    let _server = Live::start(
        web.far_command("openssl").args("s_server -accept 8443 -cert own.pem -key key.pem -www".split(' ')),
    );
    crate::support::eventually("it listens", || web.try_host("curl -sk https://chat.test:8443").status == 0);
    let script = format!(
        "import {{ chromium }} from '{PLAYWRIGHT}/index.mjs';
        for (const name of ['chromium', '{SHELL}']) {{
          const browser = await chromium.launch({{ executablePath: '/usr/bin/' + name }}), page = await browser.newPage();
          console.log((await (await page.goto('https://echo.test/a')).text()).trim());
          await page.goto('https://chat.test:8443').catch((error) => console.log(error.message.match(/ERR_\\w+/)[0]));
          await browser.close();
        }}"
    );
    web.write("browse.mjs", script).unwrap();
    settle(&web);
    let run = web.run(&format!("{PAGE}allow connect \"chat.test:8443\" trusted"), "node browse.mjs");
    run.prints(&"ok\nERR_CERT_AUTHORITY_INVALID\n".repeat(2));
    assert!(!run.stderr.contains("not kept"), "{run:#?}");
    assert!(!web.has("../.pki") && !web.has("../.local/share/pki"));
}

#[test]
fn the_users_own_database_is_kept_and_a_shown_home_gains_nothing() {
    needs!("chromium", SHELL, "certutil");
    let web = web!();
    let shown = format!("{PAGE}allow read \"~\"");
    settle(&web);
    // Here only the managed policy names the CA.
    web.run(&shown, &format!("export HOME=/tmp; {}; {}", show("chromium"), show(SHELL))).prints("1\n0\n");
    let writable = format!("{PAGE}allow write \"~\"");
    web.run(&writable, "test -e ~/.pki || echo none").prints("none\n");

    web.host(
        "mkdir -p ~/.pki/nssdb; certutil -A -d sql:$HOME/.pki/nssdb -n mine -t C,, -i ../../net/cert.pem",
    );
    let survey = || web.host("cksum ~/.pki/nssdb/*");
    let before = survey();
    let script = format!("{}; certutil -L -d sql:$HOME/.pki/nssdb | grep -c ^mine", show(SHELL));
    web.run(&writable, &script).prints("1\n1\n");
    web.run(&format!("{shown}\nprivate \"~/.pki\""), &script).prints("1\n0\n");
    web.host("mv ~/.pki ~/dotfiles; ln -s dotfiles ~/.pki");
    let listed =
        web.run(&format!("{PAGE}allow write \"~/.pki\""), "certutil -L -h all -d sql:$HOME/.pki/nssdb");
    listed.shows("mine").shows("aee:aee-0");
    assert_eq!(survey(), before);
}

#[test]
fn a_home_that_is_kept_trusts_each_runs_own_authority_beside_many_others() {
    needs!(SHELL, "certutil");
    let web = web!();
    web.host("cp ../../net/cert.pem ../many.pem; for n in {1..60}; do openssl req -x509 -newkey ed25519 -nodes -keyout /dev/null -subj /CN=$n/O=$(printf %060d 0)/OU=$(printf %060d 0); done >> ../many.pem 2> /dev/null");
    let script =
        format!("{}; certutil -L -h aee -d sql:$HOME/.pki/nssdb | grep -cE 'aee-(0|20) +C,,'", show(SHELL));
    let rules = format!("{PAGE}cache \"~/.pki\"");
    web.run(&rules, "certutil -N --empty-password -d sql:$HOME/.pki/nssdb").exits(0);
    Run::of(web.shim(&rules, &[], &script).env("SSL_CERT_FILE", "../many.pem")).started().prints("1\n2\n");
}
