//! Adds `older`, and the approval of dependencies, to a rebuilt request for a package.
//!
//! Both act only once the request's path has been confirmed, so the gateway's own lookups send no free text.

use std::sync::{Arc, OnceLock};

use aee_plan::{Service, WebRule};
use aee_registries::LATEST;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};

use super::age::AgeLimit;
use super::dependencies::{Approved, Graph, needing_patterns};
use super::listing::{LOOKUP_PERMITS, Listing, Lookup, PageReply};
use super::lockfiles::Lockfiles;
use super::lookups;
use crate::inspect::Connection;
use crate::inspect::body::Body;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{BoxFuture, RebuiltHook, ServerReply};
use crate::refusal::{BadReply, Refusal};

/// Bounds the pages that are held whole while they are filtered.
static FILTER_PERMITS: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(8);

pub struct ReleaseHook {
    /// This confirms the path.
    pub inner: Arc<dyn RebuiltHook>,
    pub listing: Arc<Listing>,
    pub lockfiles: Arc<Lockfiles>,
    pub name: String,
    pub asked: Asked,
    /// The path that is sent, unless `inner` gives another.
    pub target: String,
    pub age: Option<AgeLimit>,
    /// These are the rules on registries.
    pub rules: Arc<[WebRule]>,
    /// The request waits for an approval, which then covers what the package needs.
    pub is_held: bool,
    /// What the package needs is approved with it, and is added to this graph.
    pub graph: Option<Arc<Graph>>,
    /// The request and its secret, for the lookups that its reply may call for.
    pub sent: OnceLock<(RequestHead, Option<HeaderMap>)>,
}

/// What a request asks for.
pub enum Asked {
    /// This is the page that lists the package's releases.
    Index(aee_registries::IndexPage),
    /// This is a page about one version, or about the latest.
    Page(Option<String>),
    /// This is a download that the package's page links to.
    File(String),
    /// This is a download of a registry whose paths are composed, or its page of the latest version.
    Composed(Option<String>),
}

impl RebuiltHook for ReleaseHook {
    fn confirm<'a>(
        &'a self,
        connection: &'a Connection,
        head: &'a RequestHead,
        signature: Option<&'a HeaderMap>,
    ) -> BoxFuture<'a, Result<Option<String>, Refusal>> {
        Box::pin(async move {
            let confirmed = self.inner.confirm(connection, head, signature).await?;
            let lookup = Lookup { connection, head, signature, package: Some(&self.name) };
            let (version, file) = match &self.asked {
                Asked::Index(_) => (None, None),
                Asked::Page(version) | Asked::Composed(version) => {
                    (Some(version.as_deref().unwrap_or(LATEST)), None)
                }
                Asked::File(version) => {
                    (Some(version.as_str()), head.location.path.last().map(String::as_str))
                }
            };
            match (&self.age, version) {
                (Some(age), Some(version)) => {
                    age.check(&self.listing, lookup, (&self.name, version), file).await?
                }
                (Some(_), None) => _ = self.sent.set((head.clone(), signature.cloned())),
                (None, _) => {}
            }
            if let Some(graph) = &self.graph {
                self.approve(graph, lookup, confirmed.as_ref().unwrap_or(&self.target)).await;
            }
            Ok(confirmed)
        })
    }

    fn reply<'a>(&'a self, reply: ServerReply<'a>) -> BoxFuture<'a, Result<Response<Body>, BadReply>> {
        Box::pin(async move {
            let status = reply.status();
            let (Some(age), Asked::Index(page), Some((head, signature))) =
                (&self.age, &self.asked, self.sent.get())
            else {
                return self.pass(reply);
            };
            if head.method == Method::HEAD || !(status.is_success() || status.is_redirection()) {
                return self.pass(reply);
            }
            let connection = Arc::clone(reply.connection);
            let lookup = Lookup {
                connection: &connection,
                head,
                signature: signature.as_ref(),
                package: Some(&self.name),
            };
            let (response, answer) = reply.replace();
            let _permit = FILTER_PERMITS.acquire().await;
            let page = if status == StatusCode::OK {
                let url = self.listing.base.at(&page.path).to_string().parse().map_err(BadReply::new)?;
                PageReply::read(page.path.clone(), url, response).await?
            } else {
                // The client would get the other page whole, so the gateway follows the redirect in its place.
                let _permit = LOOKUP_PERMITS.acquire().await;
                self.listing.fetch(lookup, page).await?
            };
            let filtered = age.filter(&self.listing, lookup, &self.name, page).await?;
            Ok(answer(filtered.media_type, filtered.body))
        })
    }
}

impl ReleaseHook {
    async fn approve(&self, graph: &Graph, lookup: Lookup<'_>, target: &str) {
        let Self { listing, lockfiles, name, age, .. } = self;
        let approved = Approved { listing, lockfiles, name, age: age.as_ref(), lookup };
        match &self.asked {
            Asked::Composed(version) => {
                lockfiles.approve(listing.kind, name, Vec::from_iter(version.clone()), Vec::new())
            }
            // Only a page of links says what a release needs, or which files it has.
            Asked::Index(_)
                if aee_registries::registry(listing.kind).release_page(&[], name, "").is_some() => {}
            _ => {
                let mut passed = graph.read_page(&approved).await;
                while let Some(name) = passed.pop() {
                    passed.extend(self.read_passed_page(graph, lookup, &name).await);
                }
            }
        }
        if matches!(self.asked, Asked::File(_) | Asked::Composed(Some(_))) {
            graph.read_download(&approved, target).await;
        }
    }

    /// Reads a page that the client got before its package was known to be needed, as Cargo gets those of a
    /// lockfile first. The package is judged as if the client had asked for the page again.
    async fn read_passed_page(&self, graph: &Graph, lookup: Lookup<'_>, name: &str) -> Vec<String> {
        let Self { listing, lockfiles, .. } = self;
        let mut operation = Operation {
            name: Some(name.to_owned()),
            needed_by: graph.dependents(name),
            ..Operation::new(Service::Registry(listing.kind), listing.base.clone())
        };
        operation.matched = needing_patterns(&self.rules, &operation);
        let (allowing, is_held) = lookups::allowing(lookup.connection, lookup.head, &operation);
        let is_approved = if is_held { self.is_held } else { allowing.iter().any(|rule| rule.transitive) };
        if !is_approved {
            return Vec::new();
        }
        let (age, lookup) = (AgeLimit::of(&allowing, lockfiles), Lookup { package: Some(name), ..lookup });
        graph.read_page(&Approved { listing, lockfiles, name, age: age.as_ref(), lookup }).await
    }

    /// Passes the server's reply on. A client that kept it would not ask again in a later run, whose gateway
    /// would then not learn what the package needs.
    fn pass(&self, reply: ServerReply<'_>) -> Result<Response<Body>, BadReply> {
        let mut response = reply.pass()?;
        if self.graph.is_some() {
            response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        }
        Ok(response)
    }
}
