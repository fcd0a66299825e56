//! MCP's Skills extension, between the official client and server.

use super::web;
use crate::support::{Lab, SDKS, WORK, needs};

const PROGRAM: &str = include_str!("../sdks/mcp_skills.py");
const FILTERED: &str = "open/SKILL.md open/notes.md\nopen/SKILL.md open/notes.md\nopen/SKILL.md open/notes.md\n\
                        \"skill://shut/SKILL.md\" is denied\n\"skill://shut\" is denied\nThe notes\n";

fn publish(lab: &Lab, folder: &str) {
    for name in ["open", "shut"] {
        lab.write(
            format!("{folder}/{name}/SKILL.md"),
            format!("---\nname: {name}\ndescription: A skill\n---\n"),
        )
        .unwrap();
    }
    lab.write(format!("{folder}/open/notes.md"), "The notes").unwrap();
    lab.write(format!("{folder}/open/key.md"), "The key").unwrap();
}

#[test]
fn a_deny_on_a_resource_holds_for_skills_their_manifests_and_directories() {
    needs!(SDKS);
    let lab = Lab::new().file("program.py", PROGRAM);
    publish(&lab, "skills");
    let ask = |rules: &str| {
        lab.policy(&format!("{WORK}allow env \"PYTHONPATH\"\nallow mcp \"s\" resource \"*\"\n{rules}"));
        let server = "aee-shim mcp --server s -p ../../policy.aee -- /usr/bin/python3 program.py stdio";
        lab.host(&format!("PYTHONPATH={SDKS} /usr/bin/python3 program.py client {server}"))
    };
    assert_eq!(ask("deny mcp \"s\" resource \"skill://shut\", \"skill://open/key.md\""), FILTERED);
    let by_condition = ask("deny mcp \"s\" resource \"*\" when { args.uri like \"*shut*\" }");
    let whole = "open/SKILL.md open/key.md open/notes.md";
    assert!(by_condition.starts_with(&format!("{whole}\n")), "{by_condition}");
    assert_eq!(
        ask(""),
        format!("{whole}, shut/SKILL.md\n{whole}\n{whole}\nshut/SKILL.md\nshut/SKILL.md\nThe notes\n")
    );
}

#[test]
fn a_server_at_a_url_offers_the_skills_that_are_allowed() {
    needs!(SDKS);
    let web = web!();
    publish(&web, "../../net/skills");
    let _server = web.sdk_server(SDKS, PROGRAM);
    let url = "\"https://echo.test:9443/mcp\"";
    let rules = format!("allow mcp {url} resource \"skill://open/**\" except \"skill://open/key.md\"");
    web.sdk_client(SDKS, &rules, PROGRAM, &format!("client {url}")).prints(FILTERED);
}
