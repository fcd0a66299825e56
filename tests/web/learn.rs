//! `aee-shim learn`, on the network.

use super::registries::python_index;
use super::{Web, web};
use crate::observing::learn::{learn, rules};
use crate::support::needs;

fn variables(web: &Web) -> String {
    format!("SSL_CERT_FILE={} TOKEN={}", web.root().join("net/cert.pem").display(), web.token)
}

#[test]
fn git_and_http_get_their_own_rules_and_a_token_becomes_a_secret() {
    let web = web!().with_forge();
    let script = "cd /tmp; rm -rf $$; git clone -q https://forge.test/acme/other $$; cd $$
        git push -qf https://me:$TOKEN@forge.test/acme/app HEAD:refs/heads/agent/x; cd; rm -rf /tmp/$$
        curl -s http://echo.test:8081/docs/{a,b,c,d/e}; curl -s -d x https://chat.test/api/post; head -1 < /dev/tcp/echo.test/7003";
    let policy = learn(&web, &variables(&web), script);
    for line in [
        r#"secret token = env "TOKEN""#,
        r#"allow git fetch "https://forge.test/acme/other" with token"#,
        r#"allow git push "https://forge.test/acme/app" refs "refs/heads/agent/x" with token"#,
        r#"allow http GET "http://echo.test:8081/docs/**""#,
        r#"allow http POST "https://chat.test/api/post""#,
        r#"allow connect "echo.test:7003""#,
    ] {
        assert!(rules(&policy).contains(&line), "{line} in {policy}");
    }
    assert!(policy.matches("allow connect").count() == 1 && !policy.contains(&web.token), "{policy}");
}

#[test]
fn installs_get_registry_rules_even_with_a_warm_cache() {
    needs!("npm", "verdaccio", "pip");
    let web = web!();
    let _registry = web.verdaccio(&["left-pad@1.0.0", "@acme/kit@1.0.0"]);
    python_index(&web);
    web.write("package.json", "{}").unwrap();
    let script = "rm -rf node_modules lib; npm install -s --prefer-offline left-pad @acme/kit; pip install -q --target lib -i https://pypi.test/simple demo-lib";
    web.host(&format!("c=$PWD/../../net/cert.pem; export PIP_CERT=$c NODE_EXTRA_CA_CERTS=$c; {script}"));
    let policy = learn(&web, &variables(&web), &format!("{script}; ls node_modules lib"));
    for line in [
        r#"allow npm install "https://npm.test" packages "@acme/kit", "left-pad""#,
        r#"allow pip install "https://pypi.test/simple" files "https://files.test" packages "demo-lib", "moved""#,
    ] {
        assert!(rules(&policy).contains(&line), "{line} in {policy}");
    }
    assert!(
        !policy.contains("connect") && !policy.contains("http GET") && rules(&policy).len() < 12,
        "{policy}"
    );
}
