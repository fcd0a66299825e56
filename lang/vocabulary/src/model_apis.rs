//! The table of model APIs: the endpoints that a `model` rule opens.
//!
//! How each API reports its usage is in the gateway, which does not compile until it knows a new API.

/// The versions that may end an API's base URL. A rule that names none of them covers each.
pub const MODEL_API_VERSIONS: [&str; 3] = ["v1", "v1beta", "v1beta1"];

/// In an endpoint's path, this stands for the model's name.
const MODEL_MARK: char = '*';

/// A style of inference API. One server often speaks several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelApiKind {
    OpenAi,
    /// OpenAI's API, under the name of a deployment.
    Azure,
    Anthropic,
    /// Gemini's API, also as Vertex serves it.
    Gemini,
    /// Gemini's API, with each request and reply inside an envelope.
    CodeAssist,
    Bedrock,
}

impl ModelApiKind {
    pub const ALL: &[Self] =
        &[Self::OpenAi, Self::Azure, Self::Anthropic, Self::Gemini, Self::CodeAssist, Self::Bedrock];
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
    /// The path components that follow the API's base URL. One may start with `*`, for the model's name.
    pub path: &'static [&'static str],
    pub work: ModelWork,
    /// The keys of the body that bound the output, with a dot before a nested key. A server ignores those of another API.
    pub maxima: &'static [&'static str],
    /// A request such as `model "URL"` in `expect` or `explain` stands for a POST to each main endpoint.
    pub is_main: bool,
    /// It streams its reply, whatever the body says.
    pub always_streams: bool,
}

impl ModelEndpoint {
    /// Every known endpoint. Each comes before any other whose path is a suffix of its own.
    pub const ALL: &[Self] = {
        use ModelApiKind::{Anthropic, Azure, Bedrock, CodeAssist, Gemini, OpenAi};
        use ModelWork::{Chat, Count, Embedding, Generation};
        const CHAT: &[&str] = &["max_tokens", "max_completion_tokens"];
        const MAX_TOKENS: &[&str] = &["max_tokens"];
        const GEMINI: &[&str] = &["generationConfig.maxOutputTokens"];
        const CODE_ASSIST: &[&str] = &["request.generationConfig.maxOutputTokens"];
        const CONVERSE: &[&str] = &["inferenceConfig.maxTokens"];
        // The body of an `invoke` is in the form of the model's maker.
        const INVOKE: &[&str] = &[
            "max_tokens",
            "max_completion_tokens",
            "max_gen_len",
            "inferenceConfig.maxTokens",
            "inferenceConfig.max_new_tokens",
            "textGenerationConfig.maxTokenCount",
        ];
        &[
            Self::new(Azure, &["deployments", "*", "chat", "completions"], Chat, CHAT),
            Self::new(Azure, &["deployments", "*", "completions"], Chat, MAX_TOKENS),
            Self::new(Azure, &["deployments", "*", "embeddings"], Embedding, &[]),
            Self::new(OpenAi, &["chat", "completions"], Chat, CHAT).main(),
            Self::new(OpenAi, &["responses"], Generation, &["max_output_tokens"]).main(),
            Self::new(OpenAi, &["completions"], Chat, MAX_TOKENS),
            Self::new(OpenAi, &["embeddings"], Embedding, &[]),
            Self::new(OpenAi, &["responses", "compact"], Generation, &[]),
            Self::new(OpenAi, &["responses", "input_tokens"], Count, &[]),
            Self::new(Anthropic, &["messages"], Generation, MAX_TOKENS).main(),
            Self::new(Anthropic, &["messages", "count_tokens"], Count, &[]),
            Self::new(
                Anthropic,
                &["publishers", "anthropic", "models", "count-tokens:rawPredict"],
                Count,
                &[],
            ),
            Self::new(
                Anthropic,
                &["publishers", "anthropic", "models", "*:rawPredict"],
                Generation,
                MAX_TOKENS,
            ),
            Self::new(
                Anthropic,
                &["publishers", "anthropic", "models", "*:streamRawPredict"],
                Generation,
                MAX_TOKENS,
            ),
            Self::new(Gemini, &["publishers", "google", "models", "*:generateContent"], Generation, GEMINI),
            Self::new(
                Gemini,
                &["publishers", "google", "models", "*:streamGenerateContent"],
                Generation,
                GEMINI,
            )
            .streamed(),
            Self::new(Gemini, &["publishers", "google", "models", "*:countTokens"], Count, &[]),
            Self::new(Gemini, &["publishers", "google", "models", "*:embedContent"], Embedding, &[]),
            Self::new(Gemini, &["models", "*:generateContent"], Generation, GEMINI),
            Self::new(Gemini, &["models", "*:streamGenerateContent"], Generation, GEMINI).streamed(),
            Self::new(Gemini, &["models", "*:countTokens"], Count, &[]),
            Self::new(Gemini, &["models", "*:embedContent"], Embedding, &[]),
            Self::new(Gemini, &["models", "*:batchEmbedContents"], Embedding, &[]),
            Self::new(CodeAssist, &["v1internal:generateContent"], Generation, CODE_ASSIST),
            Self::new(CodeAssist, &["v1internal:streamGenerateContent"], Generation, CODE_ASSIST).streamed(),
            Self::new(CodeAssist, &["v1internal:countTokens"], Count, &[]),
            Self::new(Bedrock, &["model", "*", "invoke"], Generation, INVOKE),
            Self::new(Bedrock, &["model", "*", "invoke-with-response-stream"], Generation, INVOKE).streamed(),
            Self::new(Bedrock, &["model", "*", "converse"], Generation, CONVERSE),
            Self::new(Bedrock, &["model", "*", "converse-stream"], Generation, CONVERSE).streamed(),
        ]
    };

    const fn new(
        api: ModelApiKind,
        path: &'static [&'static str],
        work: ModelWork,
        maxima: &'static [&'static str],
    ) -> Self {
        Self { api, path, work, maxima, is_main: false, always_streams: false }
    }

    const fn main(self) -> Self {
        Self { is_main: true, ..self }
    }

    const fn streamed(self) -> Self {
        Self { always_streams: true, ..self }
    }

    /// Whether the model's name is in the path, and not in the body.
    pub fn has_model_in_path(&self) -> bool {
        self.path.iter().any(|part| part.starts_with(MODEL_MARK))
    }

    /// Returns its path for a request to `model`.
    pub fn path_for(&self, model: &str) -> Vec<String> {
        self.path.iter().map(|part| part.replacen(MODEL_MARK, model, 1)).collect()
    }

    /// Whether `names` end in its path, with any model's name. `is_same` compares two pieces of text.
    pub fn ends(&self, names: &[String], is_same: impl Fn(&str, &str) -> bool) -> bool {
        let matches = |(part, name): (&&str, &String)| match part.strip_prefix(MODEL_MARK) {
            Some(method) => split_method(name, method).is_some_and(|(_, end)| is_same(method, end)),
            None => is_same(part, name),
        };
        names.len() >= self.path.len() && self.path.iter().rev().zip(names.iter().rev()).all(matches)
    }

    /// Returns the model that is named in `names`, which end in its path.
    pub fn model_in<'a>(&self, names: &'a [String]) -> Option<&'a str> {
        let mut pairs = self.path.iter().rev().zip(names.iter().rev());
        pairs.find_map(|(part, name)| Some(split_method(name, part.strip_prefix(MODEL_MARK)?)?.0))
    }

    /// Whether its path continues that of another endpoint.
    pub fn is_nested(&self) -> bool {
        Self::ALL.iter().any(|other| other.path != self.path && self.path.starts_with(other.path))
    }
}

/// Splits `name` into a model's name, which is not empty, and an end that is as long as `method`.
fn split_method<'a>(name: &'a str, method: &str) -> Option<(&'a str, &'a str)> {
    name.split_at_checked(name.len().checked_sub(method.len()).filter(|length| *length > 0)?)
}
