//! The user's settings inside the sandbox: `redacted`, `keep`, `setting` and `into`.

use serde_json::{Value, json};

use crate::support::{Lab, WORK};

const SETTINGS: &str = r#"{"theme": "dark", "history": ["private"], "env": {"API_TOKEN": "canary"}}"#;

fn lab() -> Lab {
    Lab::new().file("../.tool/settings.json", SETTINGS)
}

/// Returns rules that put a redacted copy in a cache. `more` continues the last of them.
fn into(more: &str) -> String {
    format!(
        "{WORK}cache \"~/.aee/tool\" as \"TOOL\"\nallow read \"~/.tool/settings.json\" redacted into \"~/.aee/tool\" {more}"
    )
}

#[track_caller]
fn copy(lab: &Lab, rules: &str) -> Value {
    serde_json::from_str(&lab.shell(rules, "cat $TOOL/settings.json").ok()).unwrap()
}

#[test]
fn a_redacted_file_has_no_credential_even_once_the_user_has_replaced_it() {
    let lab = lab();
    let read = format!("cat {}/.tool/settings.json", lab.home().display());
    let rules = format!("{WORK}allow read \"~/.tool/settings.json\"");
    lab.shell(&rules, &read).prints(SETTINGS);
    let mut live = lab.live(&format!("{rules} redacted"), &format!("pause; {read}; echo; read -r _; {read}"));
    live.go();
    assert_eq!(live.line().trim(), SETTINGS.replace("canary", "withheld-by-aee"));
    lab.host("cd ~/.tool; cp settings.json new; mv new settings.json");
    let run = live.finish();
    assert!(!run.stdout.contains("canary"), "{run:#?}");
}

#[test]
fn keep_and_setting_shape_the_copy_and_changes_on_both_sides_last() {
    let lab = lab();
    let rules = into(r#"keep "theme", "env", "model" setting "sandbox.enabled" = false"#);
    let mut expected = json!({ "theme": "dark", "env": { "API_TOKEN": "withheld-by-aee" }, "sandbox": { "enabled": false } });
    assert_eq!(copy(&lab, &rules), expected);

    lab.shell(&rules, "sed -i 's/dark/light/; s/false/true/' $TOOL/settings.json").exits(0);
    assert_eq!(lab.read("../.tool/settings.json"), SETTINGS);
    lab.write("../.tool/settings.json", SETTINGS.replacen('{', "{\"model\": \"new\", ", 1)).unwrap();
    (expected["theme"], expected["model"]) = ("light".into(), "new".into());
    assert_eq!(copy(&lab, &rules), expected);
}

#[test]
fn a_copy_keeps_its_format_and_takes_nothing_from_the_shims_environment() {
    let lab = lab().file("../.tool/state", SETTINGS).file("../.tool/.env", "WHO=${USER}\n");
    let rules = into(
        "\nallow read \"~/.tool/state\" redacted into \"~/.aee/tool\" keep \"theme\"
         allow read \"~/.tool/.env\" redacted into \"~/.aee/tool\" keep \"WHO\"",
    );
    lab.shell(&rules, "cat $TOOL/state $TOOL/.env").prints("{\n  \"theme\": \"dark\"\n}\nWHO=\"${USER}\"\n");
}

#[test]
fn a_link_fifo_or_directory_that_an_earlier_run_left_is_replaced_and_not_followed() {
    let lab = lab().file("../other.json", r#"{"note": "canary"}"#);
    let rules = into("setting \"safe\" = true");
    let expected = copy(&lab, &rules);
    let other = lab.home().join("other.json").display().to_string();
    for leave in
        [format!("ln -s {other}"), format!("ln -s {other}.new"), "mkfifo".to_owned(), "mkdir".to_owned()]
    {
        lab.shell(&rules, &format!("rm $TOOL/settings.json && {leave} $TOOL/settings.json")).exits(0);
        assert_eq!(copy(&lab, &rules), expected, "{leave}");
    }
    let nested = into("\nallow read \"~/.tool/settings.json\" redacted into \"~/.aee/tool/nested\"");
    let home = lab.home().display().to_string();
    lab.shell(&rules, &format!("ln -s {home} $TOOL/nested")).exits(0);
    lab.shell(&nested, "cat $TOOL/nested/settings.json").shows("dark");
    assert!(!lab.has("../settings.json"));
    assert_eq!(lab.read("../other.json"), r#"{"note": "canary"}"#);
    assert!(!lab.has("../other.json.new"));
}

#[test]
fn a_deny_withholds_the_file_and_the_copy_that_an_earlier_run_had() {
    let lab = lab().file("../.tool/notes.md", "dark notes\n");
    let rules = into("\nallow read \"~/.tool/notes.md\" into \"~/.aee/tool\"");
    let script = format!("cat {{$TOOL,{}/.tool}}/{{settings.json,notes.md}}", lab.home().display());
    let readable = |rules: &str| lab.shell(rules, &script).stdout.matches("dark").count();
    assert_eq!(readable(&rules), 4, "control");
    assert_eq!(readable(&format!("{rules}\ndeny read \"~/.tool\"")), 0);
    assert_eq!(readable(&format!("{rules}\ndeny read \"~/.tool/settings.json\"")), 2);
}
