//! Checks a `route`.

use super::cursor::{Cursor, Result};
use super::modifiers::{self, Modifiers};
use super::{target, web};
use crate::web::{Route, Service};

const EXAMPLE: &str = "route model \"large-*\" to \"http://localhost:8000/v1\" as \"small\"";

pub fn read<'a>(c: &mut Cursor<'a>) -> Result<(Route, Modifiers<'a>)> {
    c.keyword("something to route", &["model"])?;
    let models = web::with_exceptions(c, |c| web::name(c, Service::Model));
    if !c.eat_word("to") {
        let found = c.next();
        return Err(c.expected(found, "`to`", EXAMPLE));
    }
    let to = Some(web::pattern(c, Service::Model)?).filter(|url| url.is_literal());
    let to = to.ok_or_else(|| target::not_one(c, "URL"))?;
    let mut model = None;
    if c.eat_word("as") {
        let name = web::name(c, Service::Model)?;
        model = Some(
            name.0
                .first()
                .and_then(|only| only.literal())
                .ok_or_else(|| target::not_one(c, "model"))?
                .to_owned(),
        );
    }
    let found = modifiers::plain(c, &["with", "because", "trusted"])?;
    web::only_over_https(&found, std::slice::from_ref(&to))?;
    Ok((Route { models, to, model, with: found.with.clone().map(|(name, _)| name) }, found))
}
