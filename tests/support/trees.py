"""A parent gateway and its children, over real MQTT on loopback."""

from support.sockets import Site
from tierfed_broker import Broker, Options
from tierfed_broker.gateway.parent import Parent

LOCAL_STEPS = ("train.lr=0.05", "train.schedule=constant")
JOB = ("compress={density=1,bits=32}", "rounds=1", "slicing.finish=0", "limits.clip=0", "data.holdout=0.1")
SITES = {"north": {0: "large", 1: "small"}, "south": {2: "medium", 3: "small", 4: "large"}}


class Tree(Site):
    def gateway(self, name, *settings, members, parent=None, port=0, test=None):
        bundle = self.project.bundle(*LOCAL_STEPS, *JOB, f"round.devices={members}", *settings)
        options = {"parent": parent and Parent.at(parent, name), "options": Options(wait_for=members), "test": test}
        broker = self.enter_context(Broker(bundle, self.folder / name, listen=f"127.0.0.1:{port}", **options))
        broker.running = self._run(broker)
        broker.url = broker.endpoints["mqtt"]
        return broker

    def fleet(self, broker, tiers):
        for index, tier in tiers.items():
            data = self.project.shard(self.folder, index, samples=40 + 15 * index)
            self.device(broker.url, index, tier=tier, data=data)

    def children(self, url, *settings, sites=SITES):
        for name, tiers in sites.items():
            self.fleet(child := self.gateway(name, *settings, members=len(tiers), parent=url), tiers)
            yield child
