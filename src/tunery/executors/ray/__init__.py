"""The `ray` executor, which runs an agent in a Ray actor for each host.

A message from the controller takes this route:

    DriverHandle -(pipe)-> RayCluster -> ActorConnection -(actor calls)-> ActorAgent -> Agent

`DriverHandle` is in the controller's process, the next two are in the Ray driver, and the last two
are in the actor.

The driver has a process of its own, unless the user's process is already connected to Ray. That is
because Ray takes over its driver's signals, prints to its terminal, and ends it when the cluster's
head is lost.
"""
