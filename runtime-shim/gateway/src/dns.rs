//! The sandbox's DNS resolver. It answers with made-up addresses and asks no other server, so a lookup
//! carries no data out.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use tokio::net::UdpSocket;

use crate::rules::NetworkRules;

const TTL_SECONDS: u32 = 60;
/// This is the usual EDNS payload size, which no link has to fragment.
const MAX_QUERY_BYTES: usize = 1232;

pub async fn serve(socket: UdpSocket, rules: Arc<NetworkRules>) {
    let mut buffer = [0; MAX_QUERY_BYTES];
    loop {
        let Ok((length, peer)) = socket.recv_from(&mut buffer).await else { continue };
        if let Some(reply) = buffer.get(..length).and_then(|query| answer(query, &rules)) {
            let _ = socket.send_to(&reply, peer).await;
        }
    }
}

/// Returns the reply to one DNS message, or `None` if the message gets none.
pub fn answer(query: &[u8], rules: &NetworkRules) -> Option<Vec<u8>> {
    let request = Message::from_vec(query)
        .ok()
        .filter(|message| message.metadata.message_type == MessageType::Query)?;
    let [question] = request.queries.as_slice() else { return None };
    let mut reply = Message::response(request.metadata.id, OpCode::Query);
    reply.metadata.recursion_desired = request.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.add_query(question.clone());

    let addresses = |name: &str| match name.rsplit('.').next() {
        Some("localhost") => Some((Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST)),
        _ if name.as_bytes().eq_ignore_ascii_case(rustix::system::uname().nodename().to_bytes()) => {
            Some((Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST))
        }
        _ => Some(rules.names.lock().ok()?.addresses(name)),
    };
    let data = match (host_name(&question.name), question.query_type) {
        (None, _) | (_, RecordType::PTR) => {
            reply.metadata.response_code = ResponseCode::NXDomain;
            None
        }
        (Some(name), RecordType::A) => Some(RData::A(addresses(&name)?.0.into())),
        (Some(name), RecordType::AAAA) => Some(RData::AAAA(addresses(&name)?.1.into())),
        _ => None,
    };
    reply.add_answers(data.map(|data| Record::from_rdata(question.name.clone(), TTL_SECONDS, data)));
    reply.to_vec().ok()
}

/// Returns the name in lower case, if a policy could name it. A dot inside a label would make one name read
/// as another, and the host's resolver would take a name that ends in a number for an address.
fn host_name(name: &Name) -> Option<String> {
    let plain = |label: &[u8]| label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
    let labels =
        name.iter().map(|label| plain(label).then(|| String::from_utf8_lossy(label).to_ascii_lowercase()));
    let labels: Vec<_> = labels.collect::<Option<_>>()?;
    let last = labels.last()?;
    (!last.starts_with("0x") && !last.bytes().all(|byte| byte.is_ascii_digit())).then(|| labels.join("."))
}
