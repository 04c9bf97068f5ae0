"""The HTTP service and its web page.

`api_keys` and `challenge_response` import without the extra [server]; the other modules need it. So this file
must import nothing.
"""
