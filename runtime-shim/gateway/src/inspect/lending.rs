//! Gathers the secrets that go with an allowed request, and refuses a request that brings a credential of its
//! own.

use std::sync::Arc;

use aee_plan::Service;

use super::Connection;
use super::admission::Approval;
use super::head::RequestHead;
use super::protocol::SecretUse;
use super::sigv4::{self, SigningScope};
use crate::refusal::Refusal;
use crate::secret::{AwsKeys, AwsSupply, Credential, Needles, Supply};

/// The secrets of one sending of a request.
pub struct Lent<'a> {
    /// It is put into the request, together with its `others`.
    pub credential: Option<Credential<'a>>,
    /// The request is signed with these keys, once it has its final form.
    pub signing: Option<(AwsKeys, SigningScope)>,
    /// The reply is searched for these.
    pub needles: Option<Arc<Needles>>,
}

pub async fn lend<'a>(
    connection: &'a Connection,
    head: &RequestHead,
    approval: &Approval<'a>,
) -> Result<Lent<'a>, Refusal> {
    let secrets = &*connection.inspector.secrets;
    let rebuilt = approval.rebuilt.as_deref();
    let name = approval.secret.unwrap_or_default();
    let signing = match secrets.supply(name) {
        Some(Supply::Aws(aws)) if approval.rewrite.route.is_none() => {
            Some(signing(name, aws, head, approval).await?)
        }
        _ => None,
    };
    let is_aws = matches!(secrets.supply(name), Some(Supply::Aws(_)));
    let (first, needles) = secrets.current(approval.secret.filter(|_| !is_aws))?;
    // A further secret that is optional may be missing, and then the sandbox has no placeholder for it.
    let further = approval.also_with.iter().filter(|name| secrets.supply(name).is_some());
    let further = further.filter_map(|name| secrets.current(Some(name)).map(|(one, _)| one).transpose());
    let others = further.collect::<Result<Vec<_>, _>>()?;
    let credential = match first {
        Some(first) => Some(Credential { others, ..first }),
        None if signing.is_some() => Some(Credential::signing(name, others)),
        None => None,
    };

    let is_from_server =
        rebuilt.is_some_and(|rebuilt| rebuilt.has_ticket || rebuilt.secret != SecretUse::Always);
    match &credential {
        Some(credential) if signing.is_some() => {
            credential.refuse_others(&without_aws_parts(head), secrets.names())?
        }
        Some(credential) if !is_from_server => credential.refuse_others(head, secrets.names())?,
        _ => {}
    }
    // A download from a host that was never sent a secret passes untouched.
    let may_echo = connection.host_gets_secret || credential.is_some() || rebuilt.is_none();
    Ok(Lent { credential, signing, needles: needles.filter(|_| may_echo) })
}

async fn signing(
    name: &str,
    aws: &AwsSupply,
    head: &RequestHead,
    approval: &Approval<'_>,
) -> Result<(AwsKeys, SigningScope), Refusal> {
    let is_s3 = approval.operations.iter().all(|(operation, _)| operation.service == Service::S3);
    let scope = match sigv4::client_scope(head)? {
        // One host may serve several services, and tell them apart by the signature.
        Some(scope) if is_s3 && scope.service != sigv4::S3 => {
            return Err(Refusal::forbidden("it is signed for another service than S3"));
        }
        Some(scope) => scope,
        None if is_s3 => SigningScope {
            region: aws.region.as_deref().unwrap_or(sigv4::FIRST_REGION).to_owned(),
            service: sigv4::S3.to_owned(),
        },
        None => {
            return Err(Refusal::forbidden(
                "it names no region and service; sign it with the placeholder in AWS_ACCESS_KEY_ID",
            ));
        }
    };
    if !is_s3
        && ["x-amz-copy-source", "x-amz-rename-source"].iter().any(|name| head.headers.contains_key(*name))
    {
        return Err(Refusal::forbidden("it takes from another object, which only an `s3` rule can allow"));
    }
    let keys = aws.current().await;
    Ok((
        keys.map_err(|why| Refusal::forbidden(format!("the secret `{name}` has no keys now: {why}")))?,
        scope,
    ))
}

/// Returns the head without what `client_scope` has checked. Many of AWS's own headers and parameters are named
/// like credentials, and are none.
fn without_aws_parts(head: &RequestHead) -> RequestHead {
    let others = head.headers.iter().filter(|(name, _)| !sigv4::is_aws_header(name));
    let headers = others.map(|(name, value)| (name.clone(), value.clone())).collect();
    RequestHead { headers, query: None, ..head.clone() }
}
