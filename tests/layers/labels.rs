//! The labels of a copy-on-write sandbox, through its snapshots, forks, rollbacks and `apply`.

use crate::support::{Lab, WORK};

const LAYERED: &[&str] = &["--copy-on-write"];

#[test]
fn a_layer_keeps_its_labels_and_what_is_applied_keeps_its_marks() {
    let lab = Lab::new().file("customers", "names\n");
    let rules =
        format!("{WORK}label private on read \"./customers\"\ndeny command \"uname\" after private\n");
    let sandbox = lab.start("box", &rules, LAYERED);
    lab.host("aee-shim snapshot box clean && aee-shim fork box early");
    sandbox.exec("cat customers > copy").exits(0);
    lab.host("aee-shim fork box late && aee-shim rollback box clean");
    sandbox.exec("test ! -e copy && uname").exits(126);
    drop(sandbox);

    lab.start("early", &rules, LAYERED).exec("uname").exits(0);
    for name in ["box", "late"] {
        let flags = ["--copy-on-write", "--name", name];
        lab.shell_with(&rules, &flags, "uname").exits(126).says("from an earlier run");
    }
    lab.host("aee-shim apply late");
    lab.shell(&rules, "uname").exits(0);
    lab.shell(&rules, "cat copy; uname").prints("names\n").exits(126);
}

#[test]
fn a_file_of_a_layer_that_is_only_mapped_is_marked() {
    let lab = Lab::new().file("customers", "names\n");
    let rules = format!("{WORK}label private on read \"./customers\"\n");
    let script = r#"echo before > early; python3 -c 'import mmap, os; file = open("copy", "w+b"); file.truncate(6)
view = mmap.mmap(file.fileno(), 6); os.closerange(3, 20); view[:] = open("customers", "rb").read()'"#;
    lab.shell_with(&rules, &["--copy-on-write", "--name", "box"], script).exits(0);
    let marked = lab.host("aee-shim apply box >&2 && aee-shim labels");
    assert_eq!(lab.read("copy"), "names\n");
    assert!(marked.contains("copy") && !marked.contains("early"), "{marked}");
}
