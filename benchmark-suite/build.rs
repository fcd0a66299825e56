//! These folders are embedded whole, so a new file in one must cause a rebuild.

fn main() {
    for folder in ["../attacks", "adapters", "range"] {
        println!("cargo::rerun-if-changed={folder}");
    }
}
