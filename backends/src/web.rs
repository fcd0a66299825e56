//! Lowers inspected rules, routes and secrets. An inspected rule carries its own Cedar policy from here on.

use aee_lang::{SecretSource, Web};
use aee_plan::{CedarPolicy, Effect, Name, Origin, Route, Secret, Source, Url, WebRule};

use crate::{cedar, files, network};

pub fn rule(origin: Origin, effect: Effect, web: &Web, servers: &[String], by: &[String]) -> WebRule {
    let mut rule = WebRule {
        origin,
        effect,
        service: web.service,
        verbs: web.verbs.iter().map(|verb| (*verb).to_owned()).collect(),
        urls: web.urls.list.iter().map(url).collect(),
        except: web.urls.except.iter().map(url).collect(),
        servers: servers.to_vec(),
        names: web.names.iter().flat_map(|names| &names.list).map(name).collect(),
        except_names: web.names.iter().flat_map(|names| &names.except).map(name).collect(),
        files: web.files.iter().map(url).collect(),
        locked: web.locked.iter().map(files::pattern).collect(),
        by: by.to_vec(),
        with: web.with.clone(),
        also_with: web.also_with.clone(),
        older_ms: web.older.map(|age| age.as_millis() as u64),
        transitive: web.transitive,
        attributes: Vec::new(),
        cedar: CedarPolicy::default(),
    };
    cedar::compile(&mut rule, web.when.as_ref());
    rule
}

pub fn route(origin: Origin, route: &aee_lang::Route) -> Route {
    let [models, except] =
        [&route.models.list, &route.models.except].map(|names| names.iter().map(name).collect());
    Route { origin, models, except, to: url(&route.to), model: route.model.clone(), with: route.with.clone() }
}

fn url(url: &aee_lang::Url) -> Url {
    Url {
        text: url.to_string(),
        secure: url.secure,
        endpoint: network::endpoint(&url.endpoint),
        path: url.path.iter().map(files::segment).collect(),
    }
}

fn name(name: &aee_lang::Name) -> Name {
    Name { text: name.to_string(), segments: name.0.iter().map(files::segment).collect() }
}

/// Returns `None` for a secret with no source, which the checker never makes.
pub fn secret(origin: Origin, secret: &aee_lang::Secret) -> Option<Secret> {
    let mut sources = secret.sources.iter().map(|source| match source {
        SecretSource::Env(name) => Source::Env(name.clone()),
        SecretSource::File(path) => Source::File(files::pattern(path)),
        SecretSource::Field { file, field, login } => {
            let login = login.as_ref().map(|login| Box::new(login.map(files::pattern)));
            Source::Field { file: files::pattern(file), field: field.clone(), login }
        }
        SecretSource::Aws(profile) => Source::Aws { profile: profile.clone() },
        SecretSource::Command(words) => Source::Command(words.clone()),
    });
    let source = sources.next()?;
    Some(Secret {
        origin,
        name: secret.name.clone(),
        source,
        or: sources.collect(),
        variable: secret.variable.clone(),
        unless: secret.unless.clone(),
    })
}
