"""Every private torch API that clipping needs, and every stand-in for one of torch's functions.

Nothing here touches a private name at import, so a rename in torch can break only `attach`, which
checks them first.
"""
