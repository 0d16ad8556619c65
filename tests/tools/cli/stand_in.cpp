// A library with nothing in it. The launcher's tests care only about where it is loaded from.
