"""The functions of the public interface, which take environments and players by name."""
