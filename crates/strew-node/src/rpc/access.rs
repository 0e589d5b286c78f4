//! Access control. No I/O.
//!
//! A web page can send requests to loopback, and read the responses through DNS rebinding. It
//! cannot omit its `Origin`, or change the name in `Host`.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use http::{HeaderMap, StatusCode, header, uri::Authority};
use subtle::ConstantTimeEq;

use crate::error::Error;

/// The address of a server, and its access rules.
#[derive(Clone)]
pub struct Access {
    pub(super) address: SocketAddr,
    token: Option<String>,
    names: Vec<String>,
}

/// Omits the token.
impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").field("address", &self.address).finish_non_exhaustive()
    }
}

impl Access {
    /// Clients must send `token`, which is optional only on loopback. They may address the
    /// server by an IP address, as `localhost`, or by one of `names`.
    pub fn new(
        address: SocketAddr,
        token: Option<String>,
        names: &[String],
    ) -> Result<Self, Error> {
        if token.is_none() && !(address.ip().is_loopback() && names.is_empty()) {
            let reason = "RPC beyond loopback, or under a host name, needs --rpc-token-file";
            return Err(Error::Settings(reason.into()));
        }
        Ok(Self { address, token, names: [names, &["localhost".into()]].concat() })
    }

    pub(super) fn check_request(
        &self,
        host: Option<&str>,
        headers: &HeaderMap,
    ) -> Result<(), (StatusCode, &'static str)> {
        let is_allowed_host =
            |host: Authority| match host.host().trim_matches(['[', ']']).parse::<IpAddr>() {
                Ok(ip) => ip.is_loopback() || !self.address.ip().is_loopback(),
                Err(_) => self.names.iter().any(|name| name.eq_ignore_ascii_case(host.host())),
            };
        if !host.and_then(|host| host.parse().ok()).is_some_and(is_allowed_host) {
            return Err((StatusCode::FORBIDDEN, "this Host is not the node's; see --rpc-host"));
        }
        // The server has no web pages, so every request with an `Origin` is cross-origin.
        if headers.contains_key(header::ORIGIN) {
            return Err((StatusCode::FORBIDDEN, "web pages may not call this node"));
        }
        let credentials = headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let credentials = credentials
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map_or("", |(_, token)| token);
        match &self.token {
            Some(token) if !bool::from(token.as_bytes().ct_eq(credentials.as_bytes())) => {
                Err((StatusCode::UNAUTHORIZED, "the token is missing or wrong"))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_status(access: &Access, host: &str, header: Option<(&'static str, &str)>) -> u16 {
        let headers =
            header.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        access
            .check_request(Some(host), &headers.collect())
            .map_or_else(|(status, _)| status.as_u16(), |()| 200)
    }

    #[test]
    fn loopback_accepts_local_hosts_and_rejects_origins() {
        let access = Access::new("127.0.0.1:9011".parse().unwrap(), None, &[]).unwrap();
        for host in ["127.0.0.1:9011", "LOCALHOST:9011", "[::1]:9011", "localhost"] {
            assert_eq!(get_status(&access, host, None), 200, "{host}");
            assert_eq!(get_status(&access, host, Some(("origin", "null"))), 403);
        }
        for host in ["example.com:9011", "localhost.example.com", "192.0.2.1", ""] {
            assert_eq!(get_status(&access, host, None), 403, "{host}");
        }
    }

    #[test]
    fn non_loopback_address_requires_a_token() {
        let address = "0.0.0.0:9011".parse().unwrap();
        assert!(Access::new(address, None, &[]).is_err());
        let access = Access::new(address, Some("secret".into()), &["node.example".into()]).unwrap();
        let build_header = |token| Some(("authorization", token));
        assert_eq!(get_status(&access, "192.0.2.1:9011", build_header("Bearer secret")), 200);
        assert_eq!(get_status(&access, "node.example", build_header("bearer secret")), 200);
        assert_eq!(get_status(&access, "example.com", build_header("Bearer secret")), 403);
        for invalid in [None, build_header("Bearer secre"), build_header("Basic secret")] {
            assert_eq!(get_status(&access, "127.0.0.1", invalid), 401);
        }
    }
}
