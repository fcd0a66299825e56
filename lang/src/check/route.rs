//! Checks a `route` statement, which sends the requests for some models to another API.
//!
//! The models may be patterns, but the destination and the name after `as` must be literal.

use super::cursor::{Cursor, Result};
use super::modifiers::{self, Modifiers};
use super::{target, web};
use crate::web::{Route, Service};

const EXAMPLE: &str = "route model \"large-*\" to \"http://localhost:8000/v1\" as \"small\"";

pub fn read<'a>(c: &mut Cursor<'a>) -> Result<(Route, Modifiers<'a>)> {
    c.keyword("something to route", &["model"])?;
    let models = web::with_exceptions(c, |c| web::name(c, Service::Model));
    if !c.eat_word("to") {
        let next = c.next();
        return Err(c.expected(next, "`to`", EXAMPLE));
    }
    let to = Some(web::url_pattern(c, Service::Model)?).filter(|url| url.is_literal());
    let to = to.ok_or_else(|| target::pattern_not_allowed(c, "URL"))?;
    let mut model = None;
    if c.eat_word("as") {
        let name = web::name(c, Service::Model)?;
        let literal = name.0.first().and_then(|only| only.literal());
        model = Some(literal.ok_or_else(|| target::pattern_not_allowed(c, "model"))?.to_owned());
    }
    let modifiers = modifiers::read_without_except(c, &["with", "because", "trusted"])?;
    web::require_one_secret(&modifiers, "a route")?;
    web::require_https_for_secret(&modifiers, std::slice::from_ref(&to))?;
    Ok((Route { models, to, model, with: modifiers.with.clone().map(|(name, _)| name) }, modifiers))
}
