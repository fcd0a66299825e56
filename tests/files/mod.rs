//! File rules: grants, links, protected files and the sandbox's own controls. `access` has the broker's tests.

mod controls;
mod git;
mod grants;
mod kernel_agreement;
mod links;
mod protect;
mod signing;
