//! The table of model APIs: the endpoints that a `model` rule opens.
//!
//! How each API reports its usage is in the gateway, which does not compile until it knows a new API.

/// A style of inference API. One server often speaks several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelApiKind {
    OpenAi,
    Anthropic,
}

impl ModelApiKind {
    pub const ALL: &[Self] = &[Self::OpenAi, Self::Anthropic];
}

/// What a request to an endpoint has the model do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelWork {
    /// The model writes an answer, whose stream reports usage only when the request asks for that.
    Chat,
    /// The model writes an answer, whose stream always reports usage.
    Generation,
    Embedding,
    /// The server counts a prompt's tokens, which spends none.
    Count,
}

/// One path of a model API that takes a POST.
#[derive(Debug, PartialEq, Eq)]
pub struct ModelEndpoint {
    pub api: ModelApiKind,
    /// The path components that follow the API's base URL.
    pub path: &'static [&'static str],
    pub work: ModelWork,
    /// The keys of the body that bound the output. A server ignores those of another API.
    pub maxima: &'static [&'static str],
    /// A request such as `model "URL"` in `expect` or `explain` stands for a POST to each main endpoint.
    pub is_main: bool,
}

impl ModelEndpoint {
    /// Every known endpoint. Each comes before any other whose path is a suffix of its own.
    pub const ALL: &[Self] = {
        use ModelApiKind::{Anthropic, OpenAi};
        use ModelWork::{Chat, Count, Embedding, Generation};
        &[
            Self::new(OpenAi, &["chat", "completions"], Chat, &["max_tokens", "max_completion_tokens"])
                .main(),
            Self::new(OpenAi, &["responses"], Generation, &["max_output_tokens"]).main(),
            Self::new(OpenAi, &["completions"], Chat, &["max_tokens"]),
            Self::new(OpenAi, &["embeddings"], Embedding, &[]),
            Self::new(OpenAi, &["responses", "compact"], Generation, &[]),
            Self::new(OpenAi, &["responses", "input_tokens"], Count, &[]),
            Self::new(Anthropic, &["messages"], Generation, &["max_tokens"]).main(),
            Self::new(Anthropic, &["messages", "count_tokens"], Count, &[]),
        ]
    };

    const fn new(
        api: ModelApiKind,
        path: &'static [&'static str],
        work: ModelWork,
        maxima: &'static [&'static str],
    ) -> Self {
        Self { api, path, work, maxima, is_main: false }
    }

    const fn main(self) -> Self {
        Self { is_main: true, ..self }
    }

    /// Whether its path continues that of another endpoint.
    pub fn is_nested(&self) -> bool {
        Self::ALL.iter().any(|other| other.path != self.path && self.path.starts_with(other.path))
    }
}
