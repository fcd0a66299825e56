//! Writes the text of a policy for `init`, `import` and `learn`, and recognises the secrets to leave out.

mod draft;
pub mod secrets;

pub use draft::{Draft, is_valid};
