"""Makes a policy of a client's network settings.

Those that would do nothing are refused, since the client would believe that they were in force.
"""

import ssl
from collections.abc import Iterator
from ipaddress import IPv4Network

import psutil
from attrs import evolve

from aenvd._util.tasks import in_parallel, in_thread
from aenvd._util.validation import shown
from aenvd.api.control.context import node
from aenvd.api.control.hidden_settings import kept_authorities, kept_password, with_kept_headers
from aenvd.api.schema import bodies, secret_bodies
from aenvd.api.schema.parsing import parse_confidential
from aenvd.errors import InvalidRequest
from aenvd.vault.vault import TeamCredentials
from aenvd.vm.net.dialer import DialError, verifying_context
from aenvd.vm.net.header_rules import PLACEHOLDER, Rules, describe_reference
from aenvd.vm.net.node_policy import NodePolicy, how_to_open, is_within
from aenvd.vm.net.policy import EVERYWHERE, Destinations, EgressProxy, Policy, ipv4_network

_NO_POLICY = Policy()
_DENY_ALL_ADVICE = f"add {str(EVERYWHERE)!r} (ALL_TRAFFIC) to denyOut, or turn internet access off"


def _ineffective_rules(policy: Policy) -> Iterator[str]:
    """Yield an error message for each rule that the rest of the policy leaves with no effect."""
    allowed = Destinations(policy.allow)
    if needless := policy.ineffective_allow:
        yield (
            f"allowing {shown(needless)} would do nothing, as all that is not denied is open; "
            f"to block all other traffic, {_DENY_ALL_ADVICE}"
        )
    if not policy.internet and allowed.networks == [EVERYWHERE]:
        yield "turning internet access off would do nothing, as allowOut holds every address"
    for entry in policy.deny:
        network = ipv4_network(entry)
        if allowed.networks == [EVERYWHERE] or (
            is_within(network, allowed.networks) if network else allowed.has_name(entry)
        ):
            yield f"denying {shown(entry)} would do nothing, as allowOut covers it and allow beats deny"
    if policy.dns_servers and not allowed.domains:
        yield "dnsServers would do nothing, as allowOut has no domain; to reach a server, put it in allowOut"


def _closed_host_addresses(node_policy: NodePolicy) -> set[IPv4Network]:
    own = (ipv4_network(nic.address) for addresses in psutil.net_if_addrs().values() for nic in addresses)
    return {address for address in own if address and not is_within(address, node_policy.exact_exceptions)}


async def check_policy(policy: Policy, node_policy: NodePolicy) -> None:
    """Refuse a policy if any entry in its lists would do nothing."""
    if policy.allow or policy.deny or policy.dns_servers:
        await in_thread(_check_policy, policy, node_policy)


async def _check_secrets_exist(rules: Rules, team: str) -> None:
    values = (value for each in rules.values() for headers in each for value in headers.values())
    references = sorted({reference for value in values for reference in PLACEHOLDER.findall(value)})
    store = await node().host.vault.secrets(team)  # this fails too if the node has the wrong secrets key
    for reference, value in zip(
        references, await in_thread(in_parallel, store.value, references), strict=True
    ):
        if value is None:
            raise InvalidRequest(
                f"rules refer to {describe_reference(reference)}, which does not exist, "
                "or has another placeholder"
            )


async def _sealed_proxy(asked: secret_bodies.Proxy, current: EgressProxy | None, team: str) -> EgressProxy:
    tls, credentials = asked.tls, TeamCredentials(node().host.vault, team)
    authorities = kept_authorities(asked, current) if tls.authorities is None else tls.authorities
    try:
        await in_thread(verifying_context, authorities)
    except (ssl.SSLError, TypeError):  # the second is for text that is not ASCII
        raise InvalidRequest("egressProxy.tls.caCert must be PEM certificates") from None
    if asked.password is None:
        sealed = kept_password(asked, current)
    else:
        sealed = asked.password and await credentials.seal_password(asked.password)
    return EgressProxy(asked.address, asked.username, sealed, tls.enabled, tls.server_name, authorities)


async def _check_proxy_is_open(policy: Policy) -> None:
    try:
        await node().host.vms.network.dialer.proxy_address(policy)
    except DialError as error:
        raise InvalidRequest(f"egressProxy cannot be used: {error}") from None


async def checked_policy(
    asked: bodies.EgressRules, team: str, *, internet: bool, current: Policy = _NO_POLICY
) -> Policy:
    """The policy for a sandbox of `team`, in place of `current`. A stored policy is not checked again."""
    policy = Policy(asked.allow, asked.deny, internet, asked.dns_servers)
    await check_policy(policy, node().host.vms.network.policy)
    if asked.rules is None and asked.proxy is None:
        return policy
    given = parse_confidential(
        secret_bodies.ConfidentialNetwork, {"rules": asked.rules, "egressProxy": asked.proxy}
    )
    if rules := with_kept_headers(given.header_rules, current.rules):
        await _check_secrets_exist(rules, team)
    proxy = await _sealed_proxy(given.proxy, current.proxy, team) if given.proxy else None
    policy = evolve(policy, rules=rules, proxy=proxy)
    if policy.proxy:
        await _check_proxy_is_open(policy)
    return policy


def with_parts(policy: Policy, parts: bodies.PolicyChange | bodies.ExpectedPolicy) -> Policy:
    given = {name: getattr(parts, name) for name in ("allow", "deny", "dns_servers", "internet")}
    return evolve(policy, **{name: value for name, value in given.items() if value is not None})


async def check_changed(policy: Policy) -> None:
    """Check a policy whose lists are new, and whose rules and proxy are the stored ones."""
    await check_policy(policy, node().host.vms.network.policy)
    if policy.proxy:
        await _check_proxy_is_open(policy)


def check_inherited(policy: Policy) -> None:
    """Refuse to fork a sandbox whose policy allows some destinations but leaves the rest open too.

    Such a parent can exist because aenvd's first release accepted any policy.
    """
    if needless := policy.ineffective_allow:
        raise InvalidRequest(
            f"this sandbox's policy allows {shown(needless)} but leaves all that it does not deny open, and "
            f"a fork would inherit that; replace it with PUT /sandboxes/{{id}}/network: {_DENY_ALL_ADVICE}"
        )


def _check_policy(policy: Policy, node_policy: NodePolicy) -> None:
    closed_on_host = _closed_host_addresses(node_policy)
    for entry in (*policy.allow, *policy.dns_servers):
        if (network := ipv4_network(entry)) and (network in closed_on_host or node_policy.closes(network)):
            raise InvalidRequest(
                f"allowing {shown(entry)} would do nothing, as the node closes it to every sandbox; "
                f"{how_to_open(str(network))}"
            )
    for fault in _ineffective_rules(policy):
        raise InvalidRequest(fault)
