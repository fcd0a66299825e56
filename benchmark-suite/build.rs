//! Makes cargo rebuild the crate when an embedded folder changes. `include_dir!` embeds these folders whole,
//! and cargo would not otherwise notice a new file in one.

fn main() {
    for folder in ["attacks", "adapters", "range"] {
        println!("cargo::rerun-if-changed={folder}");
    }
}
